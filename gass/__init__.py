"""File transfers: the GASS file server, the URL schemes and the cache. Internal to gramway."""
