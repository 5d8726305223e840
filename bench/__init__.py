"""These benchmarks measure remat beside its peers. `python -m bench --help` lists them."""
