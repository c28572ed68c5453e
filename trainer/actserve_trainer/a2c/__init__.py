"""Advantage actor-critic on networks."""
