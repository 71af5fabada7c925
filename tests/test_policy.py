"""`GASPolicy` as an SB3 policy, and a user's own features extractor."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor
from torch import nn

from gas_gym import Dataset, GASAgent, GASError, GASPlannerWrapper, GASPolicy, evaluate
from tests.encoders.test_images import BRIEF, draw, film
from tests.fixtures.kinds import KINDS
from tests.rooms import INSTANT, QUICK, UNHEALTHY, across
from tests.saving.test_released_agents import FIXTURES

pytestmark = pytest.mark.filterwarnings(UNHEALTHY, "ignore:The goal is far")


class Extractor(BaseFeaturesExtractor):
    """It has a frozen, an unused and a whole-number tensor, as real ones do."""

    def __init__(self, observation_space, features_dim=32):
        super().__init__(observation_space, features_dim)
        self.space, self.unused = observation_space, nn.Linear(1, 1)
        inputs = spaces.flatdim(observation_space)
        norm = nn.BatchNorm1d(inputs).requires_grad_(False)
        self.layers = nn.Sequential(nn.Flatten(), norm, nn.Linear(inputs, features_dim), nn.ReLU())

    def forward(self, observations):
        return self.layers(observations)


OWN = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"features_dim": 24}}


@pytest.fixture(scope="module")
def own(scraps, tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "own.gas"
    GASAgent(scraps, QUICK, seed=0, policy_kwargs=OWN).learn().save(path)
    return path


def test_an_own_extractor_trains_saves_loads_and_goes_round_the_wall(own):
    agent = GASAgent.load(own, policy_kwargs=OWN)
    assert evaluate(agent, across(), 5).success_rate == 1
    extractors = [each for each in agent.policy.modules() if isinstance(each, Extractor)]
    assert len(extractors) == 2 and agent.policy.features_extractor in extractors
    for extractor in extractors:
        assert extractor.space.shape == (2,) and extractor.layers[1].weight.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "features extractor of its own, 'Extractor'"),
        ({"features_extractor_class": Extractor}, "arguments that it was made with"),
        (OWN | {"net_arch": [8]}, "other policy_kwargs"),
    ],
)
def test_the_class_comes_from_the_caller(own, given, message):
    with pytest.raises(GASError, match=message):
        GASAgent.load(own, policy_kwargs=given)


@pytest.mark.parametrize(
    "given",
    [
        {"activation": 1},
        {"features_extractor_class": nn.Linear},
        {"net_arch": [0]},
        {"net_arch": 3},
    ],
)
def test_bad_policy_kwargs_are_refused_at_once(scraps, given):
    with pytest.raises(GASError, match=next(iter(given))):
        GASAgent(scraps, policy_kwargs=given)


def test_an_own_extractor_is_seeded_and_resumes(scraps, tmp_path):
    def learned(**options):
        agent = GASAgent(scraps, INSTANT, seed=0, policy_kwargs=OWN)
        return agent.learn(**options)

    stop = iter(range(40, -1, -1))
    learned(checkpoint=tmp_path / "a", callback=lambda *_: bool(next(stop)))
    resumed = learned(checkpoint=tmp_path / "a", resume=True).policy.parameters_to_vector()
    np.testing.assert_array_equal(resumed, learned().policy.parameters_to_vector())


def test_an_own_extractor_is_exported(own, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    agent = GASAgent.load(own, policy_kwargs=OWN)
    agent.export(tmp_path)
    seen = GASPlannerWrapper(across(), agent.planner).reset()[0]
    batch = {key: np.float32([value]) for key, value in seen.items()}
    (action,) = runtime.InferenceSession(tmp_path / "actor.onnx").run(None, batch)
    np.testing.assert_allclose(
        action[0], agent.policy.predict(seen, deterministic=True)[0], atol=1e-4
    )


def test_an_extractor_gets_a_dict_state_as_a_dict_and_an_image_channels_first(scraps, tmp_path):
    x, y = scraps.observations.T
    named = Dataset({"x": x, "y": y}, scraps.actions, scraps.episode_ends)
    combined = {"features_extractor_class": CombinedExtractor}
    policy = GASAgent(named, INSTANT, policy_kwargs=combined).learn().policy
    assert list(policy.features_extractor.extractors) == ["x", "y"]

    agent = GASAgent(film(scraps, episodes=30), BRIEF, policy_kwargs=OWN).learn()
    agent.save(tmp_path / "a.gas")
    loaded = GASAgent.load(tmp_path / "a.gas", policy_kwargs=OWN)
    assert loaded.policy.features_extractor.space.shape == (3, 13, 15)
    before, after = (
        each.predict(draw((2, 1)), goal=draw((2, 6)), deterministic=True)[0]
        for each in (agent, loaded)
    )
    np.testing.assert_array_equal(before, after)


def test_net_arch_sets_the_layers_and_is_saved(scraps, tmp_path):
    given = {"net_arch": {"pi": [24, 12], "qf": [8], "tdr": [20]}}
    GASAgent(scraps, INSTANT, policy_kwargs=given).learn().save(tmp_path / "a.gas")
    policy = GASPolicy.load(tmp_path / "a.gas")
    assert policy.net_arch == [24, 12]
    assert [weight.shape[1] for weight in policy.actor.tdr.network.weights] == [2, 20]


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("format-*/*.gas")), ids=lambda path: path.stem
)
def test_forward_is_what_predict_accelerates(path):
    policy, kind = GASPolicy.load(path), path.stem
    policy.actor.scale.clamp_(max=1e3)  # One of them scales up an input that is only rounding.
    state, space = KINDS[kind].data().observations, policy.observation_space
    state = state if isinstance(state, dict) else {"observation": state}
    space.seed(0)
    batch = {key: np.array([entry.sample() for _ in range(9)]) for key, entry in space.items()}
    batch |= {key: rows[:9] for key, rows in state.items() if rows.shape[1:] == space[key].shape}
    actions = policy(policy.obs_to_tensor(batch)[0], deterministic=True).detach().cpu().numpy()
    np.testing.assert_allclose(actions, policy.predict(batch, deterministic=True)[0], atol=2e-3)


def test_gradients_pass_through_forward(agent_file):
    policy = GASPolicy.load(agent_file, device="cpu")
    direction = torch.eye(32)[[0]] * 0.1 + torch.eye(32)[[-1]]
    inputs = {"observation": torch.tensor([[2.0, 6]]), "direction": direction}
    for name, value in inputs.items():
        action = policy(inputs | {name: value.requires_grad_()}, deterministic=True)[0, 0]
        slope, weights = torch.autograd.grad(action, [value, policy.actor.network.weights[0]])
        step = 1e-3 * slope / slope.norm()
        ahead, behind = (
            policy(inputs | {name: value + each}, deterministic=True)[0, 0]
            for each in (step, -step)
        )
        assert (ahead - behind).item() == pytest.approx(2e-3 * slope.norm().item(), rel=0.1)
        assert weights.any()


@pytest.mark.parametrize("options", [{"net_arch": [32]}, OWN])
def test_sb3s_constructor_gives_a_policy_that_can_be_trained(agent, options, tmp_path):
    env = GASPlannerWrapper(across(), agent.planner)
    policy = GASPolicy(env.observation_space, env.action_space, lambda _: 1e-3, **options)
    seen, wanted = env.reset()[0], torch.tensor([0.5, -0.25])
    for _ in range(300):
        policy.optimizer.zero_grad()
        (policy(policy.obs_to_tensor(seen)[0], True) - wanted).square().sum().backward()
        policy.optimizer.step()
    policy.save(tmp_path / "a.gas")
    loaded = GASPolicy.load(tmp_path / "a.gas", policy_kwargs=options)
    np.testing.assert_allclose(loaded.predict(seen, deterministic=True)[0], wanted, atol=0.02)
