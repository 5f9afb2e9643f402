"""The rules that decide when a job may start, and the polls of the schedulers."""
