"""The site's settings, as read and checked from gramway.toml and the files that it names."""
