"""HTCondor's formats: ClassAds, submit files and DAGs."""
