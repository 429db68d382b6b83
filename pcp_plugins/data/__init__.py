"""The cards of the built-in recipes' data."""
