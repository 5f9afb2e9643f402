"""The metrics, the health check and the status page, over plain HTTP on loopback."""
