"""The commands that have the names, flags and output of Globus's commands."""
