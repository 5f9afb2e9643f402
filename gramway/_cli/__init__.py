"""The `gramway` command."""
