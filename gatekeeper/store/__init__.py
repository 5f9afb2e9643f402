"""The SQLite database in which a site keeps its jobs."""
