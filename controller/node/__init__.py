"""The controller that runs on each node."""
