"""The shell script that runs a job's processes."""
