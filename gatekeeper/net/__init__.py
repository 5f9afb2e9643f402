"""Connections, listening ports and timers on the Twisted reactor."""
