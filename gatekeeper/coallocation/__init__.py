"""The site's part in multi-requests: groups of subjobs, their leases and their messages."""
