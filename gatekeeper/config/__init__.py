"""Reading gramway.toml, and the files that it names, into checked settings."""
