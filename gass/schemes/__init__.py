"""The URL schemes, each of which implements `gass.storage.Storage`."""
