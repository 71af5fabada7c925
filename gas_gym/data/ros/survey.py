"""What some bags hold, and a call that would load them."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gas_gym.data.options import Options
from gas_gym.data.ros import parts
from gas_gym.data.ros.storage import Bag, opened
from gas_gym.errors import GASValueError

_POSES = "PoseWithCovarianceStamped", "PoseStamped", "Pose", "Pose2D"
_SENSORS = "LaserScan", "JointState", "Image", "CompressedImage", "Imu"
_COMMANDS = "Twist", "TwistStamped", "AckermannDriveStamped", "Float64MultiArray", "Joy"
_ORDERS = "cmd", "command", "goal", "target", "initialpose"  # In the names of what is no sensor.
_RATES = 1, 2, 5, 10  # More steps a second only make routes longer.
_LEAST_MESSAGES = 10


def survey(paths: Sequence[Path], source: str) -> dict[str, Any]:
    """Return each topic's type, count and rate, and a suggestion, as values that JSON can hold."""
    types: dict[str, str] = {}
    counts, gaps, spans = Counter[str](), Counter[str](), dict[str, float]()
    duration, transform = 0.0, None
    for path in paths:
        with opened(path) as bag:
            firsts, lasts = dict[str, int](), dict[str, int]()
            for topic, time, _ in bag.messages(set(bag.counts)):
                firsts.setdefault(topic, time)
                lasts[topic] = time
            for topic, first in firsts.items():
                types.setdefault(topic, bag.kinds[topic].name)
                counts[topic] += bag.counts[topic]
                gaps[topic] += bag.counts[topic] - 1
                spans[topic] = spans.get(topic, 0) + (lasts[topic] - first) / 1e9
            duration += (max(lasts.values(), default=0) - min(firsts.values(), default=0)) / 1e9
            transform = transform or _map_transform(bag)
    topics = {
        topic: {
            "type": types[topic],
            "messages": counts[topic],
            "rate": round(gaps[topic] / spans[topic], 2) if spans[topic] > 0 else None,
        }
        for topic in sorted(types)
    }
    found = {"kind": "bag", "n_bags": len(paths), "seconds": round(duration, 2), "topics": topics}
    if not (options := _suggestion(topics, transform)):
        return found | {"suggestion": None}
    call = ", ".join([repr(source), *(f"{key}={value!r}" for key, value in options.items())])
    words = ["gas-gym", "train", source, "--out", "robot.gas"]
    for key, value in options.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        words += ["--load", f"{key}={text}"] if key == "image_size" else [f"--{key}", text]
    texts = {"call": f"load_dataset({call})", "command": shlex.join(words)}
    return found | {"suggestion": {"options": options, **texts}}


def _map_transform(bag: Bag) -> str | None:
    try:
        (choice,) = parts.choose(["/tf"], "observation", bag, Options())
    except GASValueError:
        return None
    return choice.about["name"] if choice.about.get("frame") == "map" else None


def _suggestion(topics: dict[str, Any], transform: str | None) -> dict[str, Any] | None:
    def of(kinds: Sequence[str], *, are_sensors: bool) -> list[str]:
        return [
            name
            for kind in kinds
            for name, topic in sorted(topics.items(), key=lambda item: -item[1]["messages"])
            if topic["type"].endswith(f"/{kind}")
            and not (are_sensors and (topic["messages"] < _LEAST_MESSAGES or is_order(name)))
        ]

    def is_order(name: str) -> bool:
        return any(word in name for word in _ORDERS)

    odometry = of(["Odometry"], are_sensors=True)
    # A pose in the map comes first, since runs share it.
    states = [*filter(None, [transform]), *of(_POSES, are_sensors=True), *odometry]
    states += of(_SENSORS, are_sensors=True)
    actions = sorted(of(_COMMANDS, are_sensors=False), key=lambda name: name != "/cmd_vel")
    joints = of(["JointState"], are_sensors=False)
    actions += filter(is_order, joints)
    # With no commands, measured speeds stand in.
    actions += [f"{name}/twist" for name in odometry] + [f"{name}/velocity" for name in joints]
    if not (states and actions):
        return None
    state = topics["/tf" if states[0] == transform else states[0]]
    rate = _RATES[max(int(np.searchsorted(_RATES, 1.1 * (state["rate"] or 1), "right")) - 1, 0)]
    if actions[0] == f"{states[0]}/velocity":
        states[0] += "/position"
    options = {"observation": states[:1], "action": actions[:1], "rate": rate}
    return options | ({"image_size": 64} if state["type"].endswith("Image") else {})
