"""Benchmarks. Each measures gramway and a peer in the same run, and reports the ratio."""
