"""Trains policies and publishes them as bundles."""
