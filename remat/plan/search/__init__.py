"""Searches the schedules of one graph for its frontier of plans."""
