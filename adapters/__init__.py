"""The adapters, each of which starts, watches and stops job scripts on one kind of scheduler.

This package is internal, except for the names that the `gramway` package exports.
"""
