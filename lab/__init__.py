"""A topology in network namespaces, and the benchmarks that run on it."""
