"""Networks with memory are compared with their sources over episodes that run side by side."""

import collections
import functools

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from actserve_policy import InvalidInput
from tests.trainer.importing.graphs import graph

EPISODES = torch.randn(3, 100, 4, generator=torch.Generator().manual_seed(0))
ACTIONS = {"observation_space": "Box(-inf, inf, (4,))", "output": "action"}

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:Exporting a model", "ignore:Converting a tensor"
)


def served(policy):
    """[episodes, steps, action]"""
    states = [b""] * len(EPISODES)
    steps = []
    for observations in EPISODES.transpose(0, 1).numpy():
        decisions = policy.predict_batch(observations, states=states)
        states = decisions.states
        steps.append(decisions.actions)
    return np.stack(steps, axis=1)


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.rnn = kind(4, 5, layers)
        self.head = nn.Linear(5, 2)

    @torch.jit.unused
    def check(self, policy):
        """torch runs each whole episode at once, from zeros."""
        expected = self.head(self.rnn(EPISODES.transpose(0, 1))[0]).transpose(0, 1).detach()
        np.testing.assert_allclose(served(policy), expected, atol=1e-5)


class Explicit(Recurrent):
    def forward(self, obs, h, c):
        out, (h, c) = self.rnn(obs[None], (h, c))
        return self.head(out[0]), h, c


class BatchFirst(Recurrent):
    """As in Unity's files: one state of [N, 1, size]."""

    def forward(self, obs, memory):
        out, state = self.rnn(obs[None], memory.transpose(0, 1).chunk(2, dim=2))
        return self.head(out[0]), torch.cat(state, dim=2).transpose(0, 1)


def exported(module, path, state, inputs, outputs):
    names = {"input_names": ["obs", *inputs], "output_names": ["actions", *outputs]}
    torch.onnx.export(module, (torch.zeros(1, 4), *state), path, **names, dynamo=False)
    return path


@pytest.mark.parametrize(
    ("inputs", "outputs", "options"),
    [
        (["h_in", "c_in"], ["h_out", "c_out"], {}),
        (["h0", "c0"], ["hn", "cn"], {}),
        (["state_in_0", "state_in_1"], ["state_out_0", "state_out_1"], {}),
        (["a", "b"], ["y", "z"], {"graph_state": ["b=z", "a=y"]}),
    ],
)
def test_an_onnx_state_may_have_its_batch_on_the_second_axis(inputs, outputs, options, imported, tmp_path):
    module = Explicit()
    zeros = torch.zeros(2, 1, 5)
    module.check(imported(exported(module, tmp_path / "net.onnx", (zeros, zeros + 1), inputs, outputs), **options))
    assert "Scan" not in {node.op_type for node in onnx.load(tmp_path / "models/net/1/policy.onnx").graph.node}


def test_an_onnx_state_may_have_its_batch_first(imported, tmp_path):
    module = BatchFirst(layers=1)
    file = exported(module, tmp_path / "net.onnx", [torch.zeros(1, 1, 10)], ["recurrent_in"], ["recurrent_out"])
    module.check(imported(file))


def test_an_onnx_state_may_have_no_batch_axis_and_hold_integers(imported):
    text = """(float[1, 4] obs, int64[4] count) => (float[1, 4] actions, int64[4] next_count)
        { next_count = Add(count, one)  steps = Cast<to=1>(count)  actions = Add(obs, steps) }"""
    actions = served(imported(graph(text, one=np.int64(1))))
    np.testing.assert_allclose(actions, EPISODES.numpy() + np.arange(100)[:, None], atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[1, 4] obs, float[1, 4] h) => (float[1, 4] actions) { actions = Add(obs, h) }", "`graph_state="),
        (
            "(float[1, 4] obs, float[T, 4] past_in) => (float[1, 4] actions, float[U, 4] past_out)"
            " { past_out = Concat<axis=0>(past_in, obs)  actions = ReduceMean<axes=[0]>(past_out) }",
            "Only a state of a fixed size",
        ),
    ],
)
def test_an_input_that_cannot_be_supplied_is_refused(text, message, imported, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        imported(graph(text))
    assert not (tmp_path / "models").exists()


class PolicyExporterLSTM(Recurrent):
    """Named as legged_gym's is. It was saved in the middle of an episode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("hidden_state", torch.ones(2, 1, 5))
        self.register_buffer("cell_state", torch.ones(2, 1, 5))

    def forward(self, x):
        out, (h, c) = self.rnn(x.unsqueeze(0), (self.hidden_state, self.cell_state))
        self.hidden_state[:] = h
        self.cell_state[:] = c
        return self.head(out.squeeze(0))


def test_torchscript_with_its_state_in_buffers_needs_only_trust_and_starts_at_zero(imported, tmp_path):
    module = PolicyExporterLSTM()
    torch.jit.script(module).save(tmp_path / "motion.pt")
    with pytest.raises(InvalidInput, match="`trust_pickle=True`"):
        imported(tmp_path / "motion.pt")
    module.check(imported(tmp_path / "motion.pt", trust_pickle=True))


def test_an_export_that_lost_its_state_is_asked_about_and_can_have_it_back(imported, tmp_path):
    module = PolicyExporterLSTM()
    file = exported(torch.jit.script(module), tmp_path / "net.onnx", (), [], [])
    with pytest.raises(InvalidInput, match=r"LSTM\) whose state is no input.*`memory=True`.*`memory=False`"):
        imported(file)
    assert not (tmp_path / "models").exists()
    assert not imported(file, memory=False).info.state
    module.check(imported(file, memory=True))


class BufferedCell(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell = kind(4, 5)
        self.register_buffer("h", torch.zeros(1, 5))
        self.register_buffer("c", torch.zeros(1, 5))

    def forward(self, obs):
        if isinstance(self.cell, nn.LSTMCell):
            self.h, self.c = self.cell(obs, (self.h, self.c))
        else:
            self.h = self.cell(obs, self.h)
        return self.h[:, :2]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_an_export_that_froze_the_state_of_a_cell_is_served_only_as_having_no_memory(kind, imported, tmp_path):
    file = exported(BufferedCell(kind), tmp_path / "net.onnx", (), [], [])
    for memory in None, True:
        with pytest.raises(InvalidInput, match=r"cell whose state is a constant.*`memory=False`"):
            imported(file, memory=memory)
    assert not imported(file, memory=False).info.state


@pytest.mark.parametrize(
    ("kind", "notes"),
    [(nn.RNNCell, True), (functools.partial(nn.RNNCell, bias=False, nonlinearity="relu"), False)],
    ids=["tanh", "relu, without the exporter's notes"],
)
def test_a_cell_whose_frozen_state_became_a_bias_is_noticed(kind, notes, imported):
    model = torch.onnx.export(BufferedCell(kind).eval(), (EPISODES[0, :1],), verbose=False).model_proto
    for node in () if notes else model.graph.node:
        node.ClearField("metadata_props")
    with pytest.raises(InvalidInput, match="cell whose state is a constant"):
        imported(model, output="action")


def test_a_cell_whose_state_is_an_input_is_not_taken_for_frozen(imported):
    arguments = EPISODES[0, :1], torch.zeros(1, 5)
    names = {"input_names": ["obs", "h_in"], "output_names": ["h_out"]}
    model = torch.onnx.export(nn.RNNCell(4, 5).eval(), arguments, verbose=False, **names).model_proto
    assert imported(model, output="action", graph_outputs="h_out").info.state


class Window(Recurrent):
    def forward(self, obs):
        return self.head(self.rnn(obs.transpose(0, 1))[0][-1])


def test_a_recurrent_layer_over_a_window_of_the_observation_is_no_memory(imported, tmp_path):
    module = Window()
    torch.onnx.export(module, (EPISODES[:1, :6],), tmp_path / "net.onnx", dynamo=False)
    actions = imported(tmp_path / "net.onnx", output="action").predict_batch(EPISODES[:, :6].numpy()).actions
    np.testing.assert_allclose(actions, module(EPISODES[:, :6]).detach(), atol=1e-5)


class Optional(Recurrent):
    def forward(self, observation, state=None, deterministic=True):
        out, state = self.rnn(observation[None], state)
        return self.head(out[0]), state, out.sum()


class Attribute(Recurrent):
    hidden = None

    def forward(self, observation):
        out, self.hidden = self.rnn(observation[None], self.hidden)
        self.last_action = self.head(out[0])
        return self.last_action


@pytest.mark.parametrize("make", [Optional, Explicit, lambda: Attribute(nn.GRU)], ids=["optional", "required", "kept"])
def test_a_modules_state_is_found_wherever_it_is(make, imported):
    module = make()
    module.check(imported(module, **ACTIONS, action_space="Box(-inf, inf, (2,))"))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(4, 5)

    def forward(self, obs, h, c):
        h, c = self.cell(obs, (h, c))
        return h[:, :2], h, c


@pytest.mark.parametrize("form", ["torchscript", "onnx"])
def test_a_cell_may_return_its_state(form, imported, tmp_path):
    module = Cell()
    state = [torch.zeros(3, 5)] * 2
    expected = []
    for observations in EPISODES.transpose(0, 1):
        action, *state = module(observations, *state)
        expected.append(action.detach())
    file = exported(module, tmp_path / "net.onnx", torch.zeros(2, 1, 5), ["h_in", "c_in"], ["h_out", "c_out"])
    actions = served(imported(file if form == "onnx" else torch.jit.script(module), output="action"))
    np.testing.assert_allclose(actions, torch.stack(expected, dim=1), atol=1e-5)


class Remember(nn.Module):
    def forward(self, cue, state=None):
        state = cue if state is None else state + cue
        return torch.cat([0.5 - state, state - 0.5], dim=1), state


def test_a_cue_of_one_number_is_remembered(imported):
    policy = imported(Remember(), observation_space="Box(0, 1, (1,))", output="logits")
    with policy.episode() as episode:
        assert [episode.predict([cue]).action for cue in (0, 1, 0, 0)] == [0, 1, 1, 1]


class LearntStart(Recurrent):
    def forward(self, observation, state=None):
        out, state = self.rnn(observation[None], torch.ones(2, 1, 5) if state is None else state)
        return self.head(out[0]), state


class Goal(Recurrent):
    def forward(self, observation, goal):
        return self.head(goal) + observation[:, :2]


class Growing(nn.Module):
    def forward(self, observation, past=None):
        past = observation[None] if past is None else torch.cat([past, observation[None]])
        return past.mean(dim=0), past


class History(Recurrent):
    def __init__(self):
        super().__init__()
        self.seen = collections.deque([torch.zeros(1, 4)], maxlen=2)

    def forward(self, observation):
        self.seen.append(observation)
        return observation - self.seen[0]


class Learning(Recurrent):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(4))

    def forward(self, observation):
        self.mean += 0.1 * (observation[0] - self.mean)
        return observation - self.mean


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (LearntStart(nn.GRU), "a state that is not zeros"),
        (Goal(), "takes goal, which is neither"),
        (Growing(), "takes past, which is neither"),
        (History(), "memory that cannot be carried"),
        (Learning(), "goes on learning"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_module_whose_state_cannot_be_carried_is_refused(module, message, imported, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        imported(module, **ACTIONS)
    assert not (tmp_path / "models").exists()
