"""An encoder of your own: two residual blocks over a flat Box.

actserve train ppo CartPole-v1 --encoder examples/encoder.py:Residual
"""

from torch import nn


class Residual(nn.Module):
    def __init__(self, observation_space, width=64):
        super().__init__()
        self.embedding = nn.Linear(observation_space.shape[0], width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ELU(), nn.Linear(width, width))
            for _ in range(2)
        )

    def forward(self, observations):
        features = self.embedding(observations)
        for block in self.blocks:
            features = features + block(features)
        return features
