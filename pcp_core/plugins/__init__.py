"""Plugin hooks, their discovery, and strategies by name."""
