"""Why an episode failed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gas_gym.acting.planner import OFF_THE_DATA, Plan, Planner

CAUSES = "no route", "strayed", "stalled", "ended by the env", "missed the goal", "out of time"
NO_ROUTE, STRAYED, STALLED, ENDED, MISSED, OUT_OF_TIME = CAUSES

# In horizons: how much of an episode's end shows whether it was still getting on.
_LOOK_BACK = 8
# Gaining less than this share of those steps is getting nowhere.
_PROGRESS = 0.125
# In horizons: an agent that keeps within this of one point has frozen.
_FROZEN = 0.25


def look_back(planner: Planner | None) -> int:
    return round(_LOOK_BACK * planner._router.horizon) if planner else 0


def cause_of(
    planner: Planner | None, first: Any, seen: Sequence[Any], terminated: bool, reached: bool
) -> str:
    """Judge a failure by its first observation and the latest that were `seen`.

    With no planner, only what the env itself shows can be told.
    """
    if planner and not reached and _plan(planner, first).problem not in (None, OFF_THE_DATA):
        return NO_ROUTE
    if terminated or reached or not planner:
        return ENDED if terminated else MISSED if reached else OUT_OF_TIME
    latest = seen[-1 - look_back(planner) :]
    before, last = _plan(planner, latest[0]), _plan(planner, latest[-1])
    if not last.reachable:
        return STRAYED if last.problem == OFF_THE_DATA else NO_ROUTE
    if before.steps - last.steps >= _PROGRESS * len(latest):
        return OUT_OF_TIME
    here = planner.embed(_whole(planner, latest[-1]))
    # However near the goal ψ puts it, an agent that has stopped short of it is stuck.
    moved = max(np.linalg.norm(planner.embed(_whole(planner, each)) - here) for each in latest)
    if moved < _FROZEN * planner._router.horizon and not _is_at_goal(planner, latest[-1], last):
        return STALLED
    return MISSED if last.steps <= 2 * planner._router.horizon else STALLED


def _is_at_goal(planner: Planner, observation: Any, plan: Plan) -> bool:
    """By the env's tolerance if that is known, and else to within a step."""
    gauge, goal = planner._router.gauge, observation["desired_goal"]
    if not gauge.names:
        return plan.steps <= 1
    form = planner._read_goals(None, goal, 1).partial
    exact = replace(gauge, steps=1.0, trials=None).tolerance(form)
    return planner.arrived(_whole(planner, observation), goal, tolerance=exact)


def _whole(planner: Planner, observation: Any) -> Any:
    return planner._encoder.observe(observation, (), True).observation


def _plan(planner: Planner, observation: Any) -> Plan:
    return planner.plan(_whole(planner, observation), observation["desired_goal"])
