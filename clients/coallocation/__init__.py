"""The client's co-allocator, which starts the subjobs of a multi-request together."""
