"""`remat.compile`, which compiles a model's repeated blocks one kind at a time, or else the whole model."""
