"""GASS: moving files over mutually authenticated HTTPS. Internal to gramway."""
