"""Benchmarks of remat against its peers. Run `python -m bench --help`."""
