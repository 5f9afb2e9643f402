"""The store, and its readers."""
