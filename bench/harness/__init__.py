"""The harness runs a workload in each way, saves the results, and writes them into the docs."""
