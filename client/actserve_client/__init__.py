"""Calls an actserve server."""
