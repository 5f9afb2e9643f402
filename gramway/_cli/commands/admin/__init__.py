"""The `gramway admin` commands. Most read the store, and so work while the site is stopped."""
