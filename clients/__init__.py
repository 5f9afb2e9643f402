"""The client side: site connections, job handles and the Globus commands. Internal to gramway."""
