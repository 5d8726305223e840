"""Each suite measures the figures of one table in docs/benchmarks.md."""
