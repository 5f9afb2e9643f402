"""Authentication and authorization: who a caller is, and which account they may use."""
