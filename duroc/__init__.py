"""Co-allocation: starting one request at several sites at once. No I/O. Internal to gramway."""
