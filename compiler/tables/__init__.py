"""The rules for the records, cells and names of a table, which `predict` and `serve` share. It needs no pyarrow."""
