"""The job manager: the process that takes a job through its lifecycle. Internal to gramway."""
