"""Models at URLs: shared directories, object stores and the Hugging Face Hub."""
