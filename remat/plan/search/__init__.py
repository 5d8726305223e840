"""The search finds one graph's *frontier*: its plans from the fastest down to the lowest peak."""
