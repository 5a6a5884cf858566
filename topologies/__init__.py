"""Example topologies."""
