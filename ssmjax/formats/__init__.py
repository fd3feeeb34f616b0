"""Bytes to arrays or text. Nothing here knows a model."""
