"""Starting one request at several places at once. No I/O is done here. Internal to gramway."""
