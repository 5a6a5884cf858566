"""The server: admits and stores intent, sends each node its part, and gathers status."""
