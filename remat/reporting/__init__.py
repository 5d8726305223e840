"""Shows a plan as text, JSON and HTML. Nothing here imports torch."""
