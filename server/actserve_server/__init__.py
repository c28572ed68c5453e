"""Keeps the policies of a store loaded, and answers calls for their actions."""
