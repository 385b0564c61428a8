"""Weights and state in and out: checkpoints, Hugging Face folders, and first weights from a seed."""
