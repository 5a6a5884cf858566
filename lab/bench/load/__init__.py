"""Sends and counts test traffic, in the lab's namespaces or behind `bench agent`.

iperf3 cannot count many tenants over one common window, and spends more on a small packet than a switch does.
"""
