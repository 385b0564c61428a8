"""One rank's part of a run: its inputs, how it is built, the training step, and resuming."""
