"""Passes that write the graphs and the code that run a plan."""
