"""Builds models by name, and saves and loads them."""
