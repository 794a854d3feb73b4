"""A run's versions afterwards: reading, restoring, committing and pruning them."""
