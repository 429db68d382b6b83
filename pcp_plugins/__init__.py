"""Everything built in, delivered through the same hooks as any other plugin."""
