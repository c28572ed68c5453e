"""Tensor versions of gymnasium's classic-control tasks. Each takes its constants from the environment it stands in for.

A call costs more than its arithmetic, so the equations are arranged for few calls: `addcmul(a, b, c, value=k)` is
a + k b c, and `add(a, b, alpha=k)` is a + k b.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, add, addcmul

from actserve_trainer.envs.tensor_env import TensorEnv


class _ClassicControl:
    """A task whose state starts uniformly within a box."""

    def __init__(self, device: torch.device, low: list[float], high: list[float]) -> None:
        self._low = torch.tensor(low, device=device)
        self._high = torch.tensor(high, device=device)

    def _constant(self, value: Any) -> Tensor:
        """torch converts a Python number anew in every call, which doubles the call's cost."""
        return self._low.new_tensor(value)

    def reset(self, count: int, generator: torch.Generator) -> Tensor:
        shares = self._low.new_empty(count, len(self._low)).uniform_(generator=generator)
        return torch.lerp(self._low, self._high, shares)

    def observe(self, state: Tensor) -> Tensor:
        return state


def _wrapped(angle: Tensor) -> Tensor:
    """The same angle between -π and π."""
    return add(angle, (angle / math.tau).round_(), alpha=-math.tau)


class CartPole(_ClassicControl):
    """The state is the cart's position and velocity, and the pole's angle and its rate."""

    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(device, [-0.05] * 4, [0.05] * 4)
        self._dt = env.tau
        self._gravity = env.gravity
        self._lever = env.polemass_length / env.total_mass
        self._pushes = self._constant([-env.force_mag, env.force_mag]) / env.total_mass
        self._inertia = self._constant(env.length * 4 / 3 / env.gravity)
        self._relief = env.length * env.masspole / env.total_mass / env.gravity
        self._limits = self._constant([env.x_threshold, math.inf, env.theta_threshold_radians, math.inf])
        self._last_reward, self._reward = self._constant([-1, 0] if env._sutton_barto_reward else [1, 1])

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        _, velocity, angle, rate = state.unbind(1)
        sin = angle.sin()
        cos = angle.cos()
        push = addcmul(self._pushes.index_select(0, action), rate * rate, sin, value=self._lever)
        angular_acceleration = addcmul(sin, cos, push, value=-1 / self._gravity) / addcmul(
            self._inertia, cos, cos, value=-self._relief
        )
        acceleration = addcmul(push, angular_acceleration, cos, value=-self._lever)
        state = add(state, torch.stack([velocity, acceleration, rate, angular_acceleration]).T, alpha=self._dt)
        fallen = (state.abs() > self._limits).any(1)
        return state, torch.where(fallen, self._last_reward, self._reward), fallen


class Acrobot(_ClassicControl):
    """The state is the two joints' angles, and their rates. The equations are those of Sutton and Barto's book."""

    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(device, [-0.1] * 4, [0.1] * 4)
        mass_1 = env.LINK_MASS_1
        mass_2 = env.LINK_MASS_2
        length = env.LINK_LENGTH_1
        center_1 = env.LINK_COM_POS_1
        center_2 = env.LINK_COM_POS_2
        outer = mass_2 * center_2**2 + env.LINK_MOI
        self._dt = env.dt
        self._coupling = mass_2 * length * center_2
        self._outer_inertia = self._constant(outer)
        self._whole_inertia = self._constant(mass_1 * center_1**2 + mass_2 * length**2 + env.LINK_MOI + outer)
        self._weight_1 = (mass_1 * center_1 + mass_2 * length) * 9.8
        self._weight_2 = self._constant(mass_2 * center_2 * 9.8)
        self._torques = self._constant(env.AVAIL_TORQUE)
        self._top_rates = self._constant([[env.MAX_VEL_1], [env.MAX_VEL_2]])

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        torque = self._torques.index_select(0, action)
        y = state.T.contiguous()
        dt = self._dt
        k1 = self._derivative(y, torque)  # one Runge-Kutta step
        k2 = self._derivative(add(y, k1, alpha=dt / 2), torque)
        k3 = self._derivative(add(y, k2, alpha=dt / 2), torque)
        k4 = self._derivative(add(y, k3, alpha=dt), torque)
        angles, rates = add(y, add(k1 + k4, k2 + k3, alpha=2), alpha=dt / 6).chunk(2)
        raised = angles.cumsum(0).cos_().sum(0) < -1
        state = torch.cat([_wrapped(angles), rates.clamp(-self._top_rates, self._top_rates)]).T
        return state, raised.float().sub_(1), raised

    def _derivative(self, y: Tensor, torque: Tensor) -> Tensor:
        angle_1, angle_2, rate_1, rate_2 = y.unbind()
        sin = angle_2.sin()
        cos = angle_2.cos()
        d1 = add(self._whole_inertia, cos, alpha=2 * self._coupling)
        d2 = add(self._outer_inertia, cos, alpha=self._coupling)
        phi2 = (angle_1 + angle_2).sin_().mul_(self._weight_2)
        phi1 = add(phi2, angle_1.sin(), alpha=self._weight_1)
        phi1.addcmul_(sin * rate_2, add(rate_2, rate_1, alpha=2), value=-self._coupling)
        ratio = d2 / d1
        net = addcmul(torque - phi2, ratio, phi1).addcmul_(rate_1 * rate_1, sin, value=-self._coupling)
        acceleration_2 = net.div_(addcmul(self._outer_inertia, d2, ratio, value=-1))
        acceleration_1 = phi1.addcmul_(d2, acceleration_2).div_(d1).neg_()
        return torch.stack([rate_1, rate_2, acceleration_1, acceleration_2])

    def observe(self, state: Tensor) -> Tensor:
        angle_1, angle_2, rate_1, rate_2 = state.unbind(1)
        return torch.stack([angle_1.cos(), angle_1.sin(), angle_2.cos(), angle_2.sin(), rate_1, rate_2], 1)


class _Car(_ClassicControl):
    """The state is the position and the velocity."""

    def __init__(self, env: Any, device: torch.device, gravity: float) -> None:
        super().__init__(device, [-0.6, 0], [-0.4, 0])
        self._gravity = gravity
        self._top_speed = env.max_speed
        self._ends = (env.min_position, env.max_position)
        self._wall, self._zero, self._three = self._constant([env.min_position, 0, 3])
        self._goal = self._constant([env.goal_position, env.goal_velocity])

    def _roll(self, state: Tensor, push: Tensor) -> tuple[Tensor, Tensor]:
        position, velocity = state.unbind(1)
        velocity = add(velocity + push, (position * self._three).cos_(), alpha=-self._gravity)
        position = (position + velocity.clamp_(-self._top_speed, self._top_speed)).clamp_(*self._ends)
        velocity.masked_fill_((position == self._wall) & (velocity < self._zero), 0)
        state = torch.stack([position, velocity], 1)
        return state, (state >= self._goal).all(1)


class MountainCar(_Car):
    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(env, device, env.gravity)
        self._pushes = self._constant([-env.force, 0, env.force])

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        push = self._pushes.index_select(0, action)
        state, arrived = self._roll(state, push)
        return state, torch.full_like(push, -1), arrived


class MountainCarContinuous(_Car):
    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(env, device, 0.0025)
        self._power, self._goal_reward = self._constant([env.power, 100])
        self._throttles = env.min_action, env.max_action

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        throttle = action[:, 0]
        state, arrived = self._roll(state, throttle.clamp(*self._throttles).mul_(self._power))
        return state, (self._goal_reward * arrived).addcmul_(throttle, throttle, value=-0.1), arrived


class Pendulum(_ClassicControl):
    """The state is the angle from upright, and its rate."""

    def __init__(self, env: Any, device: torch.device) -> None:
        super().__init__(device, [-math.pi, -1], [math.pi, 1])
        self._dt = env.dt
        self._top_rate = env.max_speed
        self._top_torque = env.max_torque
        self._fall = 1.5 * env.g / env.l * env.dt
        self._drive = 3 / (env.m * env.l**2) * env.dt

    def step(self, state: Tensor, action: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        angle, rate = state.unbind(1)
        torque = action[:, 0].clamp(-self._top_torque, self._top_torque)
        cost = _wrapped(angle).square_().addcmul_(rate, rate, value=0.1).addcmul_(torque, torque, value=0.001)
        rate = add(rate, angle.sin(), alpha=self._fall).add_(torque, alpha=self._drive)
        rate.clamp_(-self._top_rate, self._top_rate)
        state = torch.stack([add(angle, rate, alpha=self._dt), rate], 1)
        return state, cost.neg_(), torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, rate = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), rate], 1)


VERSIONS: dict[str | None, Callable[[Any, torch.device], TensorEnv]] = {
    "CartPoleEnv": CartPole,
    "AcrobotEnv": Acrobot,
    "MountainCarEnv": MountainCar,
    "Continuous_MountainCarEnv": MountainCarContinuous,
    "PendulumEnv": Pendulum,
}
"""By `Task.builtin`."""
