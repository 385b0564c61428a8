"""What is learned. A task turns rows into targets, and the model's output into a loss and metrics."""
