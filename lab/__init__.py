"""Temporary real sites, of gramway and of its peers, for tests and benchmarks."""
