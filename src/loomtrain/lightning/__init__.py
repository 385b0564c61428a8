"""Lightning runs the loop, through its public hooks. One Lightning batch is one global batch."""
