"""The HTTPS and JSON face."""
