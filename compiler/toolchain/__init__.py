"""The C compiler and linker."""
