"""Lightning runs the loop. One Lightning batch is one global batch. Only private.py goes past its public hooks."""
