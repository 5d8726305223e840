"""Reads what torch is doing: the frame that is being compiled, and the step that is running."""
