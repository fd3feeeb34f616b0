"""Tokenizers, the token store and batch orders."""
