"""Choosing a site for each job, from what sites say of themselves, and sending the job there."""
