"""Passes over Dynamo's graph, before the backward is traced."""
