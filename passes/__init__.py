"""Passes over FX graphs, one to a file."""

if __name__ != "remat.passes":  # a checkout has this folder under both names, and each would get its own classes
    raise ImportError("import this package as remat.passes")
