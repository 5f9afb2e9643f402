"""Adapters start, watch and stop a job script on one kind of resource.

Internal to gramway, but for the names that `gramway` passes on.
"""
