"""A table seen from above. An arm reaches in from its edge, and hides what lies beneath it."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from benchmarks.worlds import Step
from gas_gym import Dataset

SIDE = 48
_Y, _X = (np.mgrid[:SIDE, :SIDE] + 0.5) / SIDE
_COLOURS = (220, 50, 40), (40, 90, 220), (50, 180, 70)
_SHOULDER, _BUTTON = np.array([0.5, 1.1]), np.array([0.08, 0.08])
_SPEED, _REACH, _HALF, _RADIUS = 0.04, 0.06, 0.05, 0.06


def _cover(distances: np.ndarray) -> np.ndarray:
    """The share of each pixel that a shape covers, from its distance outside the shape."""
    return np.clip(0.5 - SIDE * distances, 0, 1)[..., None]


def _capsule(start: np.ndarray, end: np.ndarray, radius: float) -> np.ndarray:
    points, way = np.stack([_X, _Y], -1) - start, end - start
    along = np.clip(points @ way / max(way @ way, 1e-9), 0, 1)
    return _cover(np.linalg.norm(points - along[..., None] * way, axis=-1) - radius)


class Tabletop(gymnasium.Env):
    """An action moves the hand, and shuts it or opens it. A goal is a photograph of the table."""

    action_space: Any = spaces.Box(-1, 1, (3,), np.float32)
    limit, arm_radius = 300, 0.035

    def __init__(
        self, blocks: int = 2, *, textured: bool = False, lamp: bool = False, noise: float = 0
    ) -> None:
        """Shutting the hand on the button in the corner switches its `lamp`."""
        self.count, self.has_lamp, self.noise, self.has_shadow = blocks, lamp, noise, textured
        frame = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.observation_space = spaces.Dict({"observation": frame, "desired_goal": frame})
        grain = np.sin(45 * _Y + 5 * np.sin(7 * _X))[..., None] * (30, 25, 15)
        specks = np.random.default_rng(0).normal(0, 12, (SIDE, SIDE, 3))
        self.top = np.full((SIDE, SIDE, 3), (170, 140, 100)) + textured * (grain + specks)

    def _free_place(self, taken: Any) -> np.ndarray:
        while True:
            place = self.np_random.uniform(0.17, 0.88, 2)
            if all(np.abs(place - other).max() > 3 * _HALF for other in taken):
                return place

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        places: list[np.ndarray] = []
        for _ in range(2 * self.count):
            places.append(self._free_place(places))
        self.wanted, self.is_shut, self.held = np.array(places[self.count :]), False, -1
        self.wants_lit, is_lit = (self.np_random.random(2) < 0.5) & self.has_lamp
        self.blocks, self.is_lit = self.wanted, self.wants_lit
        self.hand = self.np_random.uniform(0.1, 0.9, 2)
        self.goal = self.render()
        self.blocks, self.is_lit = np.array(places[: self.count]), is_lit
        self.hand, self.steps = self.np_random.uniform(0.1, 0.9, 2), 0
        return {"observation": self.render(), "desired_goal": self.goal}, {}

    def step(self, action: Any) -> Step:
        action = np.clip(action, -1, 1)
        moved = np.clip(self.hand + _SPEED * action[:2], 0.04, 0.96) - self.hand
        self.hand, self.steps, shuts = self.hand + moved, self.steps + 1, action[2] > 0
        gaps = np.linalg.norm(self.blocks - self.hand, axis=1)
        if not shuts:
            self.held = -1
        elif self.held >= 0:
            self.blocks[self.held] += moved
        elif gaps.min() < _REACH:
            self.held = int(gaps.argmin())
        if shuts > self.is_shut and np.linalg.norm(self.hand - _BUTTON) < _REACH:
            self.is_lit ^= self.has_lamp
        self.is_shut = shuts
        met = bool(
            np.linalg.norm(self.blocks - self.wanted, axis=1).max() < _RADIUS
            and self.is_lit == self.wants_lit
        )
        seen = {"observation": self.render(), "desired_goal": self.goal}
        return seen, float(met), met, self.steps >= self.limit, {"is_success": met}

    def render(self) -> Any:
        layers = [
            (_cover(np.maximum(abs(_X - x), abs(_Y - y)) - _HALF), colour)
            for (x, y), colour in zip(self.blocks, _COLOURS, strict=False)
        ]
        if self.has_lamp:
            light = (255, 255, 255) if self.is_lit else _COLOURS[0]
            layers.append((_capsule(_BUTTON, _BUTTON, 0.045), light))
        if self.has_shadow:
            layers.append((0.3 * _capsule(_SHOULDER + 0.06, self.hand + 0.06, 0.04), (0, 0, 0)))
        layers += [
            (_capsule(_SHOULDER, self.hand, self.arm_radius), (70, 70, 80)),
            (_capsule(self.hand, self.hand, 0.03 if self.is_shut else 0.05), (240, 220, 60)),
        ]
        frame = self.top
        for share, colour in layers:
            frame = frame + share * (colour - frame)
        frame = frame + (self.np_random.normal(0, self.noise, frame.shape) if self.noise else 0)
        return frame.clip(0, 255).round().astype(np.uint8)

    def truth(self) -> np.ndarray:
        """The blocks' places, the lamp, and the hand's place."""
        return np.hstack([self.blocks.ravel(), self.is_lit, self.hand])

    def _errand(self) -> list[tuple[np.ndarray, int]]:
        """Return the places to go to, each with what the fingers do on the way."""
        chosen = self.np_random.integers(self.count + self.has_lamp)
        away = (self.np_random.uniform(0.1, 0.9, 2), -1)
        if chosen == self.count:
            return [(_BUTTON, -1), (_BUTTON, 1), away]
        block, place = self.blocks[chosen].copy(), self._free_place(self.blocks)
        return [(block, -1), (block, 1), (place, 1), (place, -1), away][: 4 + (place[0] < place[1])]

    def play(self, episodes: int, seed: int, rows: int = 200) -> tuple[Dataset, np.ndarray]:
        """Return aimless play by a noisy script, and the `truth` of each row."""
        frames, actions, truths = [], [], []
        for episode in range(episodes):
            seen, errand = self.reset(seed=1000 * seed + episode)[0], []
            for _ in range(rows):
                errand = errand or self._errand()
                place, fingers = errand[0]
                move = (place - self.hand) / max(1.2 * _SPEED, np.abs(place - self.hand).max())
                actions.append(np.clip([*self.np_random.normal(move, 0.15), fingers], -1, 1))
                frames.append(seen["observation"])
                truths.append(self.truth())
                seen = self.step(actions[-1])[0]
                errand = errand[bool(np.linalg.norm(place - self.hand) < 0.02) :]
        ends = rows * np.arange(1, episodes + 1)
        return Dataset(np.array(frames), np.float32(actions), ends), np.float32(truths)
