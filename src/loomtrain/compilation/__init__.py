"""Compiling a model block by block, and the cache of what was compiled."""
