import shutil

import numpy as np
import pytest
import torch
from torch import nn

from actserve_policy import InvalidInput

X = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
FOUR = "Box(-inf, inf, (4,))"


class Net(nn.Module):
    def __init__(self, call, inputs=4):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(inputs, 2)
        self.second = nn.Linear(inputs, 2)
        self.call = call

    def forward(self, observation):
        return self.call(self, observation)


def test_a_module_in_training_is_served_in_evaluation_mode_and_left_as_it_was(imported, tmp_path):
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 2), nn.Softmax(dim=-1))
    module.saved_log_probs = [module(X).log()]
    policy = imported(module, env="CartPole-v1", score_episodes=2)
    assert module.training
    assert module[0].weight.requires_grad
    served = policy.predict_batch(X.numpy(), details=True).details.probabilities
    np.testing.assert_allclose(served, module.eval()(X).detach(), atol=1e-6)
    assert b".py" not in (tmp_path / "models/net/1/policy.onnx").read_bytes()


def test_a_module_may_give_a_distribution(imported):
    module = Net(lambda net, x: torch.distributions.Normal(net.first(x), nn.functional.softplus(net.second(x))))
    policy = imported(module, observation_space=FOUR, action_space="Box(-1, 1, (2,))", output="gaussian")
    drawn = policy.sample_batch(X.numpy(), seeds=range(len(X)))
    expected = module(X).log_prob(torch.tensor(drawn.unclipped_actions)).sum(dim=1).detach()
    np.testing.assert_allclose(drawn.log_probs, expected, atol=1e-4)


class TwoArguments(Net):
    def forward(self, position, day):
        return torch.distributions.Categorical(logits=self.first(position) * day[:, None])


def test_a_tuple_may_be_separate_arguments_and_a_categorical_speaks_for_itself(imported):
    module = TwoArguments(None)
    days = torch.arange(len(X)) % 3
    policy = imported(module, observation_space=f"Tuple({FOUR}, Discrete(3))")
    served = policy.predict_batch((X.numpy(), days.numpy()), details=True).details.probabilities
    np.testing.assert_allclose(served, module(X, days).probs.detach(), atol=1e-6)


def test_of_two_distributions_neither_is_dropped_unasked(imported):
    module = Net(lambda net, x: [torch.distributions.Categorical(logits=head(x)) for head in (net.first, net.second)])
    with pytest.raises(InvalidInput, match=r"output_0\.logits.*output_1\.logits.*`graph_outputs=`"):
        imported(module, observation_space=FOUR, output="logits")


def test_an_actor_critic_for_one_observation_answers_batches(imported):
    module = Net(lambda net, x: (net.first(x.view(1, 4)), net.second(x).sum()))
    policy = imported(module, observation_space=FOUR, action_space="Discrete(2)", output="logits")
    assert policy.predict_batch(X.numpy()).actions.tolist() == module.first(X).argmax(dim=1).tolist()


@pytest.mark.parametrize("module", [nn.Linear(5, 3, bias=False), nn.Embedding(5, 3)], ids=["one-hot", "index"])
def test_a_discrete_observation_is_passed_as_the_module_takes_it(module, imported):
    policy = imported(module, observation_space="Discrete(5)", output="q_values")
    rows = module.weight.T if isinstance(module, nn.Linear) else module.weight
    np.testing.assert_allclose(policy.predict_batch(np.arange(5), details=True).details.q_values, rows.detach())


def test_a_dict_observation_is_passed_by_name(imported):
    module = Net(lambda net, x: {"q_values": net.first(x["z"]) - net.second(x["a"])}, inputs=2)
    policy = imported(module, observation_space="Dict(z=Box(-9, 9, (2,)), a=Box(-9, 9, (2,)))")
    served = policy.predict_batch({"a": X[:, :2].numpy(), "z": X[:, 2:].numpy()}, details=True).details.q_values
    np.testing.assert_allclose(served, module({"a": X[:, :2], "z": X[:, 2:]})["q_values"].detach(), atol=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "save", [lambda m, f: torch.jit.trace(m, X[:1]).save(f), torch.save], ids=["traced", "pickled"]
)
def test_a_perceptrons_file_tells_its_spaces(save, imported, tmp_path):
    module = nn.Sequential(nn.Linear(4, 8), nn.ELU(), nn.Linear(8, 2))
    save(module, tmp_path / "policy.pt")
    policy = imported(tmp_path / "policy.pt", trust_pickle=True, output="action")
    np.testing.assert_allclose(policy.predict_batch(X.numpy()).actions, module(X).detach(), atol=1e-5)


def test_a_checkpoint_is_told_from_a_network(imported, tmp_path):
    torch.save({"model_state_dict": nn.Linear(4, 2).state_dict()}, tmp_path / "model_100.pt")
    with pytest.raises(InvalidInput, match="holds weights, but not the network"):
        imported(tmp_path / "model_100.pt", trust_pickle=True)


class Masking(Net):
    def forward(self, observation, mask):
        return self.first(observation).masked_fill(~mask, -torch.inf)


def test_a_modules_mask_is_the_calls(imported):
    module = Masking(None)
    policy = imported(module, observation_space=FOUR, action_space="Discrete(2)", output="logits")
    masks = torch.tensor([[True, True], [True, False], [False, True], [True, True]]).repeat(50, 1)
    assert policy.predict_batch(X.numpy(), masks.numpy()).actions.tolist() == module(X, masks).argmax(dim=1).tolist()


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(lambda net, x: net.first(x[:, :4])), {}, "pass `env=`, or `observation_space=`"),
        (nn.Linear(3, 2), {"env": "CartPole-v1"}, r"does not take a batch of observations .*1x4 and 3x2"),
        (Net(lambda net, x: net.first(x).argmax().item()), {"env": "CartPole-v1"}, "but tensors"),
        (Net(lambda net, x: net.first(x) if x.sum() > 0 else net.second(x)), {"env": "CartPole-v1"}, "cannot export"),
        (Net(lambda net, x: net.first(x) + torch.randn(2)), {"env": "CartPole-v1"}, "draws random numbers"),
        (Net(lambda net, x: net.first(x) + np.random.normal()), {"env": "CartPole-v1"}, "answers differently"),
    ],
)
def test_a_module_that_would_be_served_wrongly_is_refused(module, options, message, imported, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        imported(module, output="logits", **options)
    assert not (tmp_path / "models").exists()


class Cameras(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)

    def forward(self, vector: torch.Tensor, images: list[torch.Tensor]) -> torch.Tensor:
        for image in images:
            vector = 2 * vector + image.flatten(1)
        return self.head(vector)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_may_take_a_vector_and_a_list_of_images(imported, tmp_path):
    module = Cameras()
    torch.jit.script(module).save(file := tmp_path / "policy.pt")
    image = "Box(0, 1, (1, 2, 2))"
    near, far = torch.rand(2, len(X), 1, 2, 2)
    options = {"trust_pickle": True, "output": "action"}
    with pytest.raises(InvalidInput, match=r"need a Tuple.*ONNX file") as caught:
        imported(file, observation_space=f"Dict(state={FOUR}, near={image}, far={image})", **options)
    assert "tensor([" not in str(caught.value)
    policy = imported(file, observation_space=f"Tuple({FOUR}, {image}, {image})", **options)
    actions = policy.predict_batch((X.numpy(), near.numpy(), far.numpy())).actions
    np.testing.assert_allclose(actions, module(X, [near, far]).detach(), atol=1e-5)
    shutil.rmtree(tmp_path / "models")
    policy = imported(file, observation_space=f"Dict(state={FOUR}, near={image})", **options)
    actions = policy.predict_batch({"state": X.numpy(), "near": near.numpy()}).actions
    np.testing.assert_allclose(actions, module(X, [near]).detach(), atol=1e-5)
