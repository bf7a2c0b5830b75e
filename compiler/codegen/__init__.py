"""The code generation stage: a lowered program becomes `compiled.so` and `compiled.params`."""
