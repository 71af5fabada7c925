"""The one step that `predict`, the wrappers, the forecast and practice all take.

It needs only NumPy. The networks and the search for a route come in as functions.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym.acting.memory import Memory, PlannerState, Rows
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.acting.steering import Steering


class Seen(NamedTuple):
    """What an encoder makes of one observation or a batch."""

    observation: Any
    states: Floats
    batched: bool = True
    history: Rows = ()


class Slots(NamedTuple):
    """What each slot does in a step. Each is given its own memory, and which episodes start."""

    observe: Callable[[Any, Rows, Any], Seen]
    steer: Callable[[Seen, Any, PlannerState | None, Any], "Steering"]
    """From what is seen and a goal to a direction."""
    act: Callable[[Seen, "Steering", Rows, Any], tuple[np.ndarray, Rows]] | None = None
    """None where the caller has a controller of its own, as behind a wrapper."""
    acted: Callable[[Rows, Any], Rows] = lambda history, _: history
    """Adds the actions to the encoder's memory."""


class Stepped(NamedTuple):
    actions: Any
    memory: Memory
    seen: Seen
    steering: "Steering"


def step(slots: Slots, observation: Any, goal: Any, memory: Memory, starts: Any = None) -> Stepped:
    """Encode an observation, find its way to the goal, and choose the action that leads there."""
    seen = slots.observe(observation, memory.history, starts)
    steering = slots.steer(seen, goal, memory.route, starts)
    actions, chunk = slots.act(seen, steering, memory.chunk, starts) if slots.act else (None, ())
    history = slots.acted(seen.history, actions) if slots.act else seen.history
    return Stepped(actions, Memory(steering.memory, history, chunk), seen, steering)
