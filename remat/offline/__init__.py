"""Plans a step without running it: from a model traced on fake tensors, or from captured graphs."""
