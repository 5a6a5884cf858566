"""The machine under a node: its devices, and the backends that do ESP."""
