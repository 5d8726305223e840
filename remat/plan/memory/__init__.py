"""These modules work out the memory that uncompiled code, gradients and the allocator take."""
