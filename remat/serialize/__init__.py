"""Graph files: their schema, and reading and writing them. None of this needs torch."""
