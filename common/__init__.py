"""Code that any program needs: reading text, retrying, and the calls that only Linux has."""
