"""What all commands share: parsing flags, printing errors and showing progress."""
