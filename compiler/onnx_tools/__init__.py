"""Tools for ONNX graphs that several stages use."""
