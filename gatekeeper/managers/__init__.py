"""The gatekeeper's side of the job managers: starting them, and storing their reports."""
