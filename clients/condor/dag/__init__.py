"""Workflows in DAGMan's language."""
