import numpy as np
import pytest

from gas_gym import Dataset, GASAgent, GASConfig, GASValueError, evaluate
from tests.encoders.test_images import BRIEF, draw, film, filmed
from tests.rooms import INSTANT, QUICK, UNHEALTHY, part_of

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


def test_headings_lead_round_the_wall_and_fine_tuning_teaches_them_new_places(scraps, tmp_path):
    x, y = scraps.observations.T
    config = QUICK.replace(image_steps=1, image_details=1, odometry=True)
    agent = GASAgent(film(scraps), config, seed=0, device="cpu").learn_tdr()
    agent.save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas", dataset=film(part_of(scraps, x < 4)))
    agent.build_graph().learn_policy().save(tmp_path / "a.gas")
    agent = GASAgent.load(tmp_path / "a.gas")
    agent.extend(film(part_of(scraps, (x > 4) | (y > 8))), fine_tune=True)
    assert evaluate(agent, filmed(), episodes=1).success_rate == 1


@pytest.fixture
def windowed(scraps, monkeypatch):
    """Make agents whose blob keeps to one part of a wide frame, and which take that window."""
    monkeypatch.setattr("gas_gym.encoders.images.light.outruns", lambda *_: True)
    clips = film(scraps, "grey", 400)
    frames = np.pad(clips.observations[:, ::2], [(0, 0), (0, 1), (12, 13)])
    config = BRIEF.replace(tdr_steps=100, policy_steps=100, objective="bc")
    data = Dataset(frames, clips.actions, clips.episode_ends)
    return lambda: GASAgent(data, config, seed=0, device="cpu")


def test_it_is_used_only_with_a_window_and_moves_that_the_body_explains(windowed, scraps):
    agent = windowed().learn()
    assert agent.config.odometry
    assert agent.learn_policy(policy_steps=1).config.odometry is False
    whole = GASAgent(film(scraps, episodes=400), agent._model.requested, seed=0, device="cpu")
    assert whole.learn_tdr().learn_policy(policy_steps=100).config.odometry is False


def test_a_checkpoint_from_before_odometry_resumes_without_it(windowed, tmp_path, monkeypatch):
    agent, path = windowed(), tmp_path / "run"
    with monkeypatch.context() as earlier:
        earlier.setattr("gas_gym.resolve._LEAST_EXPLAINED", 2)
        agent.learn(checkpoint=path, callback=lambda *_: agent.num_timesteps < 110)
    assert windowed().learn(checkpoint=path, resume=True).config.odometry is False


def test_a_resumed_run_ends_as_an_unbroken_one(scraps, tmp_path):
    def new():
        clips = film(scraps, episodes=30)
        data = Dataset(clips.observations, (clips.actions > 0) @ [1, 2], clips.episode_ends)
        return GASAgent(data, BRIEF.replace(odometry=True, arrival=0), seed=0, device="cpu")

    broken, path = new(), tmp_path / "run"
    broken.learn(checkpoint=path, callback=lambda *_: broken.num_timesteps < 12)
    agents = new().learn(), new().learn(checkpoint=path, resume=True)
    np.testing.assert_equal(*(each.policy.parameters_to_vector() for each in agents))
    assert agents[1].predict(draw((2, 1)), goal=draw((3, 3)))[0] in range(4)


def test_it_needs_the_light_encoder_and_cloning(scraps):
    with pytest.raises(GASValueError, match="Leave objective"):
        GASConfig(odometry=True, objective="ddpg+bc")
    with pytest.raises(GASValueError, match="needs images"):
        GASAgent(scraps, INSTANT.replace(odometry=True)).learn()
