"""The fetching of job results, for commands, submit files, DAGs and the library."""
