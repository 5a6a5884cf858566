"""The topology file: from bytes to a checked model, and back."""
