"""Environments with several agents, in PettingZoo's two forms.

An episode of such an environment is a game. Each agent has a seat in it, and plays an episode of its own.
"""
