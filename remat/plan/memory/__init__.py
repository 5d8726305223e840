"""Works out what compiled code, gradients and the allocator take."""
