"""For the operator of one machine: what it can do, whether its card is safe, and an archive for support."""
