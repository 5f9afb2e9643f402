"""The commands that have Globus's names, flags and output."""
