"""Passes that rewrite the joint graph."""
