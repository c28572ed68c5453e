"""Simulators as the trainer steps them: the task, the batch interface, and an adapter for each kind."""
