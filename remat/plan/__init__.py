"""The planner takes a plain graph and returns a schedule. Nothing here imports torch."""
