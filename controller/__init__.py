"""The model, the server, the node controller and the command line."""
