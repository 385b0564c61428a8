"""What gpu_counts.py runs on the simulated GPU. Only `cases` can be imported without one."""
