"""The test suite that `gramway adapter check` runs against a service."""
