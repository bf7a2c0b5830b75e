"""Lowers a transformer that generates text to the entries that the runtime's search calls."""
