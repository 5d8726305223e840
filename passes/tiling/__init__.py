"""Tiling runs the ops around a wide value, such as logits, on a few rows at a time."""
