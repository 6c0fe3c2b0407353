"""Choosing by measurement: the precision, the fast paths and the micro-batch size."""
