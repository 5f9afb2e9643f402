"""The rules that decide when a job may start."""
