"""What runs in every step of a compiled model."""
