"""Helpers for reading and editing FX graphs, which all passes share."""
