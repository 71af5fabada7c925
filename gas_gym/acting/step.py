"""The one step that `predict`, the wrappers, the forecast and practice all take.

It needs only NumPy. The networks and the search for a route come in as functions.
"""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gas_gym.acting.goals import Goal
from gas_gym.acting.memory import Memory, PlannerState, Rows
from gas_gym.errors import GASWarning
from gas_gym.utils.types import Floats

if TYPE_CHECKING:
    from gas_gym.acting.planner import Planner
    from gas_gym.acting.steering import Steering
    from gas_gym.encoders.reading import Reading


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


def slots_of(
    encoder: "Reading",
    planner: "Planner",
    play: Callable[..., tuple[Floats, Rows]],
    restore: Callable[[Floats, Floats], np.ndarray],
    random: Any,
    *,
    searches: bool = True,
) -> Slots:
    """With no `random` generator, actions are deterministic."""

    def act(seen: Seen, steering: Any, chunk: Any, starts: Any) -> tuple[np.ndarray, Any]:
        inputs = encoder.for_actor(seen.observation, seen.states)
        outputs, kept = play(inputs, steering.directions, steering.embedded, chunk, starts, random)
        if searches and (pilot := planner._pilot):
            outputs, kept = pilot(seen.states, steering, outputs, chunk, starts, random)
        return restore(outputs, seen.states), kept

    return Slots(encoder.observe, planner._aim, act, encoder.acted)


def predicted(
    slots: Slots,
    encoder: "Reading",
    observation: Any,
    state: Any,
    starts: Any,
    goal: Any,
    tolerance: Any,
) -> tuple[np.ndarray, Rows | None, Floats]:
    """`step`, with what `predict` takes. Returns what it gives, and then the states."""
    if tolerance is not None:
        goal = Goal(goal.target if isinstance(goal, Goal) else goal, tolerance)
    memory = Memory.of(state, encoder.history_size)
    actions, memory, seen, steering = step(slots, observation, goal, memory, starts)
    if not steering.near_data:
        warnings.warn(
            "The goal is far from all of the data, so it may not be reached. Check its units, "
            "or record data near it. planner.plan(observation, goal) tests a goal.",
            GASWarning,
            stacklevel=4,
        )
    is_batch = encoder.is_batch(seen.batched, starts)
    return actions if is_batch else actions[0], memory.as_state(), seen.states
