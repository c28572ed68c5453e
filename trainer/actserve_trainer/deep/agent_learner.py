"""An agent with its update rule, and all that a learner does with them that needs no environment."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import numpy as np
import torch

from actserve_policy.bundle import NETWORK, Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import Output, StateTensor
from actserve_policy.spaces import ActionSpace, Array, Box
from actserve_trainer.deep.a2c import A2C
from actserve_trainer.deep.agent import Agent
from actserve_trainer.deep.experience import Sequences
from actserve_trainer.deep.losses import approximate_kl, explained_variance
from actserve_trainer.deep.optimizer import UpdateResult, UpdateRule
from actserve_trainer.deep.ppo import PPO
from actserve_trainer.deep.rollout import Rollout
from actserve_trainer.deep.snapshots import load, save
from actserve_trainer.envs.task import Spaces
from actserve_trainer.onnx.builder import load_weights, to_onnx
from actserve_trainer.run.learner import Arrays
from actserve_trainer.settings.networks import A2CSettings, PPOSettings


def output_for(space: ActionSpace) -> Output:
    return "gaussian" if isinstance(space, Box) else "logits"


@contextmanager
def torch_state(threads: int) -> Iterator[None]:
    """Sets torch's global state, and then gives the caller's back."""
    earlier, dtype = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.set_num_threads(earlier)
        torch.set_default_dtype(dtype)


class AgentLearner:
    epsilon = None

    def __init__(self, spaces: Spaces, settings: A2CSettings | PPOSettings, device: torch.device) -> None:
        self._spaces, self._settings = spaces, settings
        self.output = output_for(spaces.action_space)
        self._updates = 0
        self._last: tuple[Rollout, UpdateResult] | None = None
        with self._torch():
            # torch's CPU generator reads only 32 bits of a seed, so all of it is hashed into those.
            weights_seed, play_seed = np.random.SeedSequence(settings.seed).generate_state(2).tolist()
            self._generator = torch.Generator(device).manual_seed(play_seed)
            agent = self._agent = Agent(spaces, settings, device)
            self._algorithm: UpdateRule = (
                A2C(agent, settings) if isinstance(settings, A2CSettings) else PPO(agent, settings, self._generator)
            )
            agent.initialize(torch.Generator().manual_seed(weights_seed), self._algorithm.value_gain)
        self.state_tensors = tuple(
            StateTensor(name=name, shape=held.shape[1:], dtype=str(held.dtype).removeprefix("torch."))
            for name, held in agent.initial_state(0).items()
        )

    def _torch(self) -> AbstractContextManager[None]:
        return torch_state(self._settings.threads)

    def _load(self, bundle: Bundle) -> None:
        """Its critic speaks in rewards, so `_rescale_critic` must follow once their scale is known."""
        load_weights(self._agent, bundle.files[NETWORK])
        self._agent.rows.count_as_seen(bundle.manifest.settings["steps_used"])

    def _rescale_critic(self) -> None:
        for part in self._agent.value_head:
            part /= self._agent.reward_scale

    def diagnostics(self) -> dict[str, float]:
        if self._last is None:
            return {}
        rollout, (before, returns, policy_loss, value_loss, _) = self._last
        with self._torch():
            after = Sequences.of(rollout).predicted_by(self._agent)
            return {
                "loss/policy": policy_loss.item(),
                "loss/value": value_loss.item(),
                "policy/entropy": before.entropy.item(),
                "policy/kl": approximate_kl(after.log_probs, before.log_probs).item(),
                "critic/explained_variance": explained_variance(before.values, returns).item(),
            }

    def parameters(self) -> Arrays:
        return save(self._agent.policy_tensors())

    def _on_cpu(self, parameters: Arrays) -> Agent:
        with self._torch():
            agent = Agent(self._spaces, self._settings, torch.device("cpu"))
            load(agent.policy_tensors(), parameters)
        return agent

    def outputs(self, parameters: Arrays) -> Outputs:
        agent = self._on_cpu(parameters)

        def run(arguments: list[Array]) -> Arrays:
            with self._torch():
                return save(agent.outputs([torch.tensor(part) for part in arguments]))

        return run

    def export(self, parameters: Arrays) -> tuple[str, bytes]:
        with self._torch():
            return NETWORK, to_onnx(self._on_cpu(parameters))

    def observation_ranges(self) -> dict[str, Range]:
        return self._agent.pack.ranges()
