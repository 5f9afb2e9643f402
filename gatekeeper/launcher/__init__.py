"""The launcher, which is the only process of a site that runs as root."""
