"""Simulators that step many environments in one call: an adapter for each kind, and how episodes are played in them."""
