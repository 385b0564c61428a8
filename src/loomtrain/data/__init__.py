"""From users' files to micro-batches: readers, the token cache, the order of examples."""
