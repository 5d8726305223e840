"""Runs a workload in each way, and saves and plots the results."""
