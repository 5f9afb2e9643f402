"""Metrics, health and the status page, over plain HTTP on loopback."""
