"""A job's files, on this host or on a host that is reached by SSH."""
