"""The transfer of a job's input, output and results."""
