"""Readers for the networks that earlier releases stored."""
