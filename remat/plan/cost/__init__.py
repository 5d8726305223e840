"""Predicts how long an op takes on a device."""
