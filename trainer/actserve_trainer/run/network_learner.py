"""What every network learner shares, whatever its source of experience: seeding, starting weights and the export."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch

from actserve_policy.bundle import NETWORK, Bundle
from actserve_policy.bundle.manifest import Range
from actserve_policy.bundle.probes import Outputs
from actserve_policy.description import StateTensor
from actserve_policy.errors import InvalidInput
from actserve_policy.spaces import Array
from actserve_trainer.algorithms.algorithm import Algorithm, Setup
from actserve_trainer.data.snapshots import load, save
from actserve_trainer.data.trajectory import Trajectory
from actserve_trainer.envs.task import Spaces
from actserve_trainer.migrations.bounds import rebounded
from actserve_trainer.migrations.graphs import is_handwritten, weights_of_handwritten
from actserve_trainer.networks import export
from actserve_trainer.networks.graph_cache import graph_of
from actserve_trainer.networks.policy import PolicyNetwork
from actserve_trainer.run.learner import Arrays, Candidate, Diverged, Findings, Report
from actserve_trainer.settings.networks import NetworkSettings, is_trained_network

AlgorithmClass: TypeAlias = Callable[[Setup, Any], Algorithm]

_STEPS_OF_A_CLONE = 10**7


@contextmanager
def torch_state(threads: int) -> Iterator[None]:
    """Sets torch's global state, and then gives the caller's back."""
    earlier_threads = torch.get_num_threads()
    earlier_dtype = torch.get_default_dtype()
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(earlier_threads)
        torch.set_default_dtype(earlier_dtype)


def check_finite(scalars: dict[str, float], steps: int) -> None:
    if not all(map(math.isfinite, scalars.values())):
        raise Diverged(
            f"the loss is no longer finite at step {steps:,}: check the sizes of the rewards and observations"
        )


class NetworkLearner:
    epsilon = None

    def __init__(
        self, make: AlgorithmClass, spaces: Spaces, settings: NetworkSettings, device: torch.device, slots: int
    ) -> None:
        self._spaces = spaces
        self._has_critic = False
        """Whether the starting version supplied a critic."""
        self._settings = settings
        self._reports: list[Report] = []
        # torch's CPU generator reads only 32 bits of a seed, so all of it is hashed into those.
        weights_seed, play_seed = np.random.SeedSequence(settings.seed).generate_state(2).tolist()
        self._generator = torch.Generator(device).manual_seed(play_seed)
        with self._torch(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weights_seed)  # layers draw their first weights from it, on the CPU
            self.algorithm = make(Setup(spaces, device, self._generator, slots), settings)
            self.policy = self.algorithm.policy
            self._progress = torch.zeros((), device=device)
            if settings.encoder:
                _ = self._graph  # so that one that cannot be exported is refused before it is trained
        self.output = self.policy.output
        self.state_tensors = tuple(
            StateTensor(name=name, shape=held.shape[1:], dtype=str(held.dtype).removeprefix("torch."))
            for name, held in self.policy.initial_state(0).items()
        )

    def parameters(self) -> Arrays:
        return save(self.policy.state_dict())

    def take_reports(self) -> list[Report]:
        reports = self._reports
        self._reports = []
        return reports

    def evaluate(self, play: Callable[[Arrays], float]) -> Candidate:
        parameters = self.parameters()
        return Candidate(parameters, play(parameters))

    def findings(self, parameters: Arrays) -> Findings:
        return Findings()

    def outputs(self, parameters: Arrays) -> Outputs:
        policy = self._copy_on_cpu()
        load(policy.state_dict(), parameters)

        def run(arguments: list[Array]) -> Arrays:
            with self._torch(), torch.inference_mode():
                return save(policy(*map(torch.tensor, arguments)))

        return run

    def export(self, parameters: Arrays) -> tuple[str, bytes]:
        return NETWORK, export.with_weights(self._graph, parameters)

    def value_unit(self, parameters: Arrays) -> float:
        return float(parameters["value_unit"])

    def observation_ranges(self) -> dict[str, Range]:
        rows = self.policy.preprocessor.rows
        return rows.ranges() if rows else {}

    def _take_weights(self, bundle: Bundle) -> bool:
        """Loads the bundle's weights. Returns False if they do not fit, so that it must be cloned.

        Either way, `_settle` must follow.
        """
        if not is_trained_network(bundle.manifest):
            return False
        recorded = bundle.manifest.settings
        # A bundle never decides which code is run, so its encoder is not taken over.
        if recorded.get("encoder") and not self._settings.encoder:
            raise InvalidInput(f"it was trained with the encoder {recorded['encoder']}: pass `encoder=` again")
        if any(recorded.get(name, value) != value for name, value in self._architecture().items()):
            return False
        model = onnx.load_from_string(bundle.files[NETWORK])
        needs_migrating = is_handwritten(model) or bundle.manifest.action_space != self.policy.heads.space
        if needs_migrating and not hasattr(self.policy, "critic_output"):  # only actor-critics have migrations
            return False
        weights = weights_of_handwritten(model, self.policy) if is_handwritten(model) else export.weights_of(model)
        tensors = self.policy.state_dict()
        taken = {name: tensor for name, tensor in tensors.items() if name in weights}
        same_shapes = all(weights[name].shape == tensor.shape for name, tensor in taken.items())
        if not (same_shapes and self._needed_weights() <= taken.keys()):
            return False
        if not is_handwritten(model):  # those graphs were in the environment's units
            weights = rebounded(weights, bundle.manifest.action_space, self.policy.heads)
        load(taken, weights)
        self._has_critic = "critic_output.weight" in taken
        self._count_as_seen(recorded["steps_used"])
        if bundle.manifest.algorithm == "bc":
            self._start_as_clone()
        self._set_initial_std()
        return True

    def _start_as_clone(self) -> None:
        """Nearly freezes the normaliser: exploring brings new observations, and following them would change
        the policy."""
        self._count_as_seen(_STEPS_OF_A_CLONE)
        self.algorithm.start_exploring()
        self._set_initial_std()

    def _settle(self, rollouts: Iterator[Trajectory]) -> None:
        """Fits the critic to the inherited policy, before that is updated."""
        if self._has_critic:
            self.algorithm.calibrate(next(rollouts))
        else:
            self.algorithm.warm_up_critic(rollouts)

    def _check_can_clone(self) -> None:
        if self._settings.privileged or not hasattr(self.policy, "actor_output"):
            raise InvalidInput("its network is not the one that these settings make, and they cannot start as a clone")

    def _set_initial_std(self) -> None:
        if "initial_std" in self._settings.model_fields_set:
            for gaussian in self.policy.heads.gaussians:
                gaussian.log_std.detach().fill_(math.log(self._settings.initial_std))

    def _count_as_seen(self, steps: int) -> None:
        rows = self.policy.preprocessor.rows
        if rows and rows.normalizer:
            rows.normalizer.count_as_seen(steps)

    def _needed_weights(self) -> set[str]:
        """The weights that affect an action. A critic of standardised returns is not exported, and starts afresh."""
        exported = export.weights_of(onnx.load_from_string(self._graph))
        return {name for name in exported.keys() & self.policy.state_dict() if not name.startswith(("critic", "value"))}

    def _architecture(self) -> dict[str, Any]:
        return self._settings.model_dump(mode="json", include=set(self._settings.ARCHITECTURE))

    def _torch(self) -> AbstractContextManager[None]:
        return torch_state(self._settings.threads)

    def _copy_on_cpu(self) -> PolicyNetwork:
        return copy.deepcopy(self.policy).cpu()

    @cached_property
    def _graph(self) -> bytes:
        with self._torch():
            return graph_of(self._copy_on_cpu())
