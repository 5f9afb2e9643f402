"""The Resource Specification Language (RSL): parse, evaluate and print. Internal to gramway."""
