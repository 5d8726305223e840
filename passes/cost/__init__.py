"""Finds the work and the workspace of each op."""
