"""The sites behind `ssh://` addresses: their login, and the personal site that serves each."""
