"""The cost model predicts how long an op takes on a device."""
