"""Our own Lightning callbacks."""
