"""The built-in padding strategies."""
