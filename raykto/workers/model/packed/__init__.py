"""Prefix trees, and attention over them."""
