"""The client side: talking to sites, following jobs, and the stock commands. Internal."""
