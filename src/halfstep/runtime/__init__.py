"""Devices, collectives, seeding and timers: the layer that every other one may import."""
