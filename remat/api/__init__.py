"""The functions that users call: `compile`, `partitioner`, `verify`, `measure` and `report`."""
