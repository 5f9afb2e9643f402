"""The `gramway` command. main.py lists its commands, and says how to add one."""
