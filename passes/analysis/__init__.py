"""Passes that find facts about the joint graph for the planner."""
