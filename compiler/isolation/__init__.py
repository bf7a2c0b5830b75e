"""Runs the code that opens a model in a confined child process, under limits of time and memory."""
