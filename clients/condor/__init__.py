"""HTCondor's submit files."""
