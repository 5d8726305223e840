"""Passes over FX graphs, one to a file."""

# A checkout has this folder under two names, and each would get its own copy of every class.
if __name__ != "remat.passes":
    raise ImportError("import this package as remat.passes")
