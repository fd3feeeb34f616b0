"""A model's weights to and from other programs' files."""
