"""Wide outputs that are computed only if they are read, and the ops that the caller applies to them."""
