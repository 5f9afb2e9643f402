"""The job manager: the lifecycle, and the process that drives a job through it. Internal."""
