"""Process groups, and the implementations of all-gather and reduce-scatter that a device chooses from."""
