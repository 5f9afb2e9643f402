"""The job service, which checks and carries out every operation on a job."""
