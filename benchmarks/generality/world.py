"""What the worlds share: a goal env around a pure step function, and an exact reference."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.worlds import Step

COMPASS = np.array([(x, y) for x in (-1, 0, 1) for y in (-1, 0, 1)], np.float32)


class World(gymnasium.Env):
    """`advance`, `crashed` and `achieved` take a batch of states, so that a search can use them."""

    action_space: Any = spaces.Box(-1, 1, (2,), np.float32)
    limit, radius, ends_at_goal = 200, 0.4, True
    moves: np.ndarray = COMPASS
    """The actions that the reference tries."""
    grain: Any = 0.1
    """The reference takes states this close together for one."""
    memory = 0.9
    """How much of its last action the data's driver keeps."""

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            {
                key: spaces.Box(-np.inf, np.inf, np.shape(value), np.float64)
                for key, value in self.reset(seed=0)[0].items()
            }
        )

    def draw(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a start and a goal."""
        raise NotImplementedError

    def advance(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def crashed(self, states: np.ndarray) -> np.ndarray:
        return np.zeros(len(states), bool)

    def achieved(self, states: np.ndarray) -> np.ndarray:
        return states[:, :2]

    def met(self, states: np.ndarray) -> np.ndarray:
        return np.linalg.norm(self.achieved(states) - self.goal, axis=1) < self.radius

    def sensed(self) -> np.ndarray:
        return self.state[0]

    def observe(self) -> dict[str, Any]:
        parts = self.sensed(), self.achieved(self.state)[0], self.goal
        names = "observation", "achieved_goal", "desired_goal"
        return {name: np.array(part, np.float64) for name, part in zip(names, parts, strict=True)}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        start, self.goal = self.draw()
        self.state, self.steps, self._plan = np.array([start]), 0, []
        self._habit = np.zeros(self.action_space.shape)
        return self.observe(), {}

    def step(self, action: Any) -> Step:
        self.state, self.steps = self.advance(self.state, np.array([action])), self.steps + 1
        crashed = bool(self.crashed(self.state)[0])
        met = bool(self.met(self.state)[0]) and not crashed
        ended = crashed or (met and self.ends_at_goal)
        return self.observe(), float(met), ended, self.steps >= self.limit, {"is_success": met}

    def drive(self, _: Any = None) -> Any:
        """Return the action of whoever recorded the data, who has no goal."""
        if isinstance(self.action_space, spaces.Discrete):
            return int(self.np_random.integers(self.action_space.n))
        jolt = self.np_random.normal(0, 0.4, self._habit.shape)
        self._habit = np.clip(self.memory * self._habit + jolt, -1, 1)
        return np.float32(self._habit)

    def reference(self) -> Any:
        """Return the next action of a breadth-first search in the true dynamics."""
        self._plan = self._plan or self._search()
        return self._plan.pop()

    def _search(self) -> list[Any]:
        """Return a quickest way's actions, last first, or any actions if there is none."""
        states, seen, layers, count = self.state, set(), [], len(self.moves)
        while len(states) and len(layers) < self.limit:
            tried = np.tile(np.arange(count), len(states))
            states = self.advance(states.repeat(count, axis=0), self.moves[tried])
            cells = np.floor(states / self.grain).astype(np.int64) @ 1021 ** np.arange(
                states.shape[1]
            )
            alive = np.flatnonzero(~self.crashed(states))
            firsts = alive[np.unique(cells[alive], return_index=True)[1]]
            kept = np.array([row for row in firsts if cells[row] not in seen], np.int64)
            seen.update(cells[kept])
            states = states[kept]
            layers.append(kept)
            if (met := self.met(states)).any():
                row, actions = met.argmax(), []
                for layer in reversed(layers):
                    row, move = divmod(layer[row], count)
                    actions.append(self.moves[move])
                return actions
        return [self.moves[0]] * self.limit
