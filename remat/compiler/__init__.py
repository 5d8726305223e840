"""Takes a joint graph through the passes, and compiles the functions that its plans call."""
