import sys
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest
from PIL import Image, ImageColor, ImageSequence

from gas_gym import Dataset, GASAgent, GASValueError, GASWarning, evaluate, plot
from gas_gym.reporting.video import write_video
from tests.encoders.test_images import BRIEF, draw, film, filmed
from tests.rooms import INSTANT, UNHEALTHY, Room, across, free, named, room

pytestmark = pytest.mark.filterwarnings(UNHEALTHY)


class Painted(Room):
    """Renders as one colour."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, render_mode=None, broken=False):
        super().__init__(start=(2, 1), goal=(2, 5))
        self.render_mode, self.broken = render_mode, broken

    def render(self):
        if self.broken:
            raise RuntimeError("no screen")
        return np.full((20, 20, 3), (255, 0, 255), np.uint8)


gymnasium.register(
    "Across-v0", Room, max_episode_steps=60, kwargs={"start": (2, 1), "goal": (10, 1)}
)
gymnasium.register("Painted-v0", Painted, max_episode_steps=60)
gymnasium.register("Blind-v0", Painted, max_episode_steps=60, kwargs={"broken": True})


def line(figure, label):
    (found,) = (each for each in figure.axes[0].lines if each.get_label().startswith(label))
    return found


def test_the_map_shows_the_nodes_and_the_episode(agent):
    figure = plot(agent, across("info"))
    nodes, episode = figure.axes[0].lines[0], line(figure, "Task 1: reached in")
    np.testing.assert_array_equal(nodes.get_xydata(), agent.planner.graph.vs["observation"])
    track = episode.get_xydata()
    assert track[0].tolist() == [2, 1] and np.linalg.norm(track[-1] - (10, 1)) < 1
    assert all(map(free, track)) and f" {len(track) - 1} steps" in episode.get_label()


@pytest.mark.filterwarnings("ignore:The goal is far")
def test_an_unreachable_task_says_so_and_shows_the_route_that_is_tried(agent):
    figure = plot(agent, room(steps=2, start=(2, 1), goal=(45, 1)))
    _, episode, waypoints, *_ = figure.axes[0].lines
    assert "unreachable" in episode.get_label() and len(waypoints.get_xydata()) > 1


def test_coordinates_are_chosen_by_number_or_name_or_are_psi(agent):
    plan = agent.planner.plan(np.array([2.0, 1]), np.array([10.0, 1]))
    swapped = plot(agent, plan=plan, coordinates=["observation[1]", 0])
    np.testing.assert_array_equal(line(swapped, "Plan 1").get_xydata(), plan.waypoints[:, ::-1])
    # In ψ the U lies open, so its feet are as far apart as the way round.
    ends = line(plot(agent, plan=plan, coordinates="psi"), "Plan 1").get_xydata()[[0, -1]]
    assert np.linalg.norm(ends[0] - ends[1]) == pytest.approx(
        agent.planner.distance(*plan.waypoints[[0, -1]]), rel=0.2
    )


def test_a_dict_state_with_a_partial_goal(scraps):
    ends = scraps.episode_ends[:60]
    points = scraps.observations[: ends[-1]]
    state = {"achieved_goal": points, "observation": np.hypot(*points.T)[:, None]}
    data = Dataset(state, scraps.actions[: ends[-1]], ends, achieved_goals=points)
    agent = GASAgent(data, INSTANT, seed=0, device="cpu").learn()
    figure = plot(agent, across("partial", steps=3), coordinates=["achieved_goal[0]", 1])
    assert line(figure, "Task 1: missed after 3").get_xydata()[0].tolist() == [2, 1]


@pytest.mark.parametrize(("form", "stack"), [("channels first", 2), ("grey", 1)])
def test_a_route_of_images_is_a_strip_of_real_frames(scraps, form, stack):
    config = BRIEF.replace(frame_stack=stack)
    agent = GASAgent(film(scraps, form, 30), config, seed=0, device="cpu").learn()
    figure = plot(agent, gymnasium.wrappers.TimeLimit(filmed(form), 2))
    start, *waypoints, goal = (image.get_array()[..., 0] for image in figure.axes[1].images)
    np.testing.assert_array_equal([start, goal], draw([(2, 1), (10, 1)], "grey"))
    recorded = {frame.tobytes() for frame in draw(scraps.observations[:270], "grey")}
    assert all(frame.tobytes() in recorded for frame in waypoints)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coordinates": [0, 2]}, "from 0 to 1"),
        ({"coordinates": "xy"}, "'psi'"),
        ({"plan": [1, 2]}, "planner.plan"),
        ({"env": room("named")}, "observation"),
    ],
)
def test_bad_requests(agent, options, message):
    with pytest.raises(GASValueError, match=message):
        plot(agent, **options)


def centre_of(frame, colour):
    """Where a colour is, above the legend."""
    pixels = np.asarray(frame.convert("RGB"), int)[:-40]
    return np.argwhere(np.abs(pixels - ImageColor.getrgb(colour)).max(axis=2) < 20).mean(axis=0)


def test_the_video_shows_the_subgoal_going_round_the_wall(run, agent_file, tmp_path):
    out = tmp_path / "a.gif"
    assert run("eval", agent_file, "--env=Across-v0", "--episodes=1", "--video", out)[0] == 0
    with Image.open(out) as video:
        frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(video)]
    down, right = np.transpose([centre_of(frame, "darkorange") for frame in frames[:-6]])
    assert right[-1] > right[0] + 100 and down.min() < min(down[0], down[-1]) - 20


def test_an_mp4_has_the_env_beside_the_map(agent, tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    episodes = evaluate(agent, "Painted-v0", 1).episodes
    write_video(agent, "Painted-v0", episodes, tmp_path / "a.mp4")
    header, *frames = ffmpeg.read_frames(tmp_path / "a.mp4")
    assert header["size"] == (768, 416) and len(frames) > episodes[0].length
    assert Image.frombytes("RGB", header["size"], frames[0]).getpixel((200, 200)) == pytest.approx(
        (255, 0, 255), abs=8
    )


def test_an_env_that_cannot_render_leaves_the_map(agent, tmp_path):
    with pytest.warns(GASWarning, match="no screen"):
        write_video(agent, "Blind-v0", evaluate(agent, "Blind-v0", 1).episodes, tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as video:
        assert video.size == (384, 416)


@pytest.mark.parametrize(("name", "message"), [("a.avi", ".mp4 or .gif"), ("a.mp4", "[video]")])
def test_a_video_that_cannot_be_written_is_refused_first(run, name, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    assert message in run("eval", "missing.gas", "--env=Room-v0", "--video", name)[0]


def test_reprs(agent, scraps):
    assert repr(scraps) == (
        "Dataset(3,000 episodes, 24,000 transitions, observations (2,), actions (2,))"
    )
    assert (
        repr(GASAgent(scraps)) == "GASAgent(observations (2,), actions (2,), learned nothing yet)"
    )
    assert f"{agent.planner.graph.vcount()} nodes" in repr(agent) and "healthy" in repr(agent)


def test_a_control_character_in_a_name_leaves_the_svg_well_formed(few, tmp_path):
    agent = GASAgent(named(few, column_names=["x\x07", "y"]), INSTANT, seed=0).learn()
    plot(agent, out=tmp_path / "graph.svg")
    assert ElementTree.parse(tmp_path / "graph.svg").getroot().tag.endswith("svg")
