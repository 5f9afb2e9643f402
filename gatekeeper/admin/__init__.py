"""What a site's admin does to it: looking, steering, checking and migrating."""
