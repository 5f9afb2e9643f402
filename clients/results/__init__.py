"""Fetching the results of jobs, for commands, submit files, DAGs and the library alike."""
