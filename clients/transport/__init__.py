"""Connections to a site, by GRAM or by HTTPS."""
