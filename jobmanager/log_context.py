"""The id of the job that this process is working on, which each line of its log shows."""

job: int | None = None
