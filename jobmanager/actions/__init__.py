"""Short actions that a manager does for the gatekeeper, such as reading a file or polling."""
