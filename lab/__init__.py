"""Throw-away real sites, ours and the peers', for tests and benchmarks."""
