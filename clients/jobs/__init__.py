"""The job handle, and the code that submits and follows jobs."""
