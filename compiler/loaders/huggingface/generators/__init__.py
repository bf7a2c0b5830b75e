"""Hugging Face models that generate text. Each family has a file that describes its network."""
