"""Passes over FX graphs, one to a file."""
