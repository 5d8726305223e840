"""`remat run` puts this folder on the path of the processes that it starts, so it holds `sitecustomize` alone."""
