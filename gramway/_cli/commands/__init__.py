"""The code and the flags of each `gramway` command."""
