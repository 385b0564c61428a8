"""Weights and state in and out: checkpoints, Hugging Face folders, and initialization from a seed."""
