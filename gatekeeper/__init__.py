"""A site: its folder and settings, the launcher, and the gatekeeper. Internal to gramway."""
