"""A compilation request: its options, parsed and checked without opening the model."""
