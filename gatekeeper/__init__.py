"""The server side of a site: its settings, its launcher and its gatekeeper. Not a public API."""
