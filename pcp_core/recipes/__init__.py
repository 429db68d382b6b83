"""Recipes: their schema, and reading them with overrides."""
