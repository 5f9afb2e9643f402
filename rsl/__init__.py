"""The Resource Specification Language: read, evaluate and print. Internal to gramway."""
