"""The job that this process is working on, for each line that it logs."""

job: int | None = None
