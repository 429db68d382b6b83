"""What `pcp models` does: adding, listing, describing, pushing and pulling models."""
