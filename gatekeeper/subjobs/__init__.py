"""Multi-requests, as far as a site has a part in them."""
