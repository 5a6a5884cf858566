"""`pqslice connect`: one slice on a machine that is not a node."""
