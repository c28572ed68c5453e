"""Sarsa, Expected Sarsa and Q-learning on tables."""
