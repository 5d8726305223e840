"""One budget for a whole training step, however many graphs and sizes it has."""
