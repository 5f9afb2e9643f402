"""The GRAM face, which stock Globus clients use."""
