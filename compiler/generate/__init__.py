"""`neo-compile generate`."""
