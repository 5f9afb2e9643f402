"""The REST face: JSON over HTTPS."""
