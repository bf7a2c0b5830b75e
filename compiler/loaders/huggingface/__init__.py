"""Hugging Face folders, as transformers, sentence-transformers and timm save them."""
