"""The built-in tasks and their metrics."""
