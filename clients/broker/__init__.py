"""Choosing a site for a job, from what sites say of themselves."""
