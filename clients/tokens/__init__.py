"""A user's bearer tokens: where they come from, and which sites may see them."""
