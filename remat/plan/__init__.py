"""The planner: a plain graph in, a schedule out. Nothing here imports torch."""
