"""A scripted cook for Gymnasium-Robotics' kitchen, who never does all four target subtasks."""

from dataclasses import dataclass
from typing import Any

import gymnasium
import mujoco
import numpy as np

from gas_gym.data.kitchen import POSITIONS
from gas_gym.recording.simulation.recipes import Recipe

ARM = slice(7)
FINGERS = slice(7, 9)
# Where the joints tend when the hand leaves them a choice, and how strongly.
POSTURE = np.array([-1.0, -1.7, 1.6, -2.0, 0.2, 1.5, 1.5])
HABIT = 1e-3
# An action of 1 asks for this many radians, of which a step covers about half.
REACH = 0.16
FASTEST_TURNS = np.array([0.07, 0.06, 0.06, 0.07, 0.08, 0.08, 0.08])
# In metres: how far back the hand lines up, and a height at which it clears the kettle.
STANDOFF = 0.13
OVER_KETTLE = 2.1


@dataclass(frozen=True)
class Subtask:
    """How to move one thing. Places are in the world, with the thing as it is at the start."""

    joint: str
    goal: float
    """For the joint; for the kettle, its y."""
    lead: float
    """How far ahead of the thing the hand aims while moving it."""
    place: tuple[float, float, float]
    yaw: float = 0.0
    pitch: float = 0.0
    grasps: bool = False
    twists: bool = False
    sidestep: float = 0.0
    """How far to the right the hand goes on leaving, so as not to push the thing back."""


TARGETS = (
    Subtask("microwave", -0.75, 0.14, (-0.640, 0.483, 1.84), yaw=0.5, grasps=True, sidestep=0.2),
    Subtask("kettle", 0.75, 0.06, (-0.27, 0.20, 1.71), yaw=-0.1, pitch=-0.7),
    Subtask("light_switch", -0.69, 0.6, (-0.365, 0.572, 2.28), yaw=0.2, grasps=True),
    Subtask("slide_cabinet", 0.37, 0.07, (-0.108, 0.595, 2.56), pitch=0.2),
)
KNOBS = (
    Subtask("knob_Joint_2", -0.88, 0.8, (-0.256, 0.60, 2.226), grasps=True, twists=True),
    Subtask("knob_Joint_4", -0.92, 0.8, (-0.256, 0.60, 2.34), grasps=True, twists=True),
)


def _rotation(axis: Any, angle: float) -> np.ndarray:
    quaternion, matrix = np.empty(4), np.empty(9)
    mujoco.mju_axisAngle2Quat(quaternion, np.array(axis, float), angle)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)


def _limited(vector: np.ndarray, length: float) -> np.ndarray:
    return vector * length / max(float(np.linalg.norm(vector)), length)


def _turn(axes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the rotation vector from one set of axes to another."""
    quaternion, turn = np.empty(4), np.empty(3)
    mujoco.mju_mat2Quat(quaternion, (wanted @ axes.T).ravel())
    mujoco.mju_quat2Vel(turn, quaternion, 1)
    return turn


class KitchenDriver:
    """Does three of the four target subtasks and turns the burners' knobs, in a random order."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        env: Any = gymnasium.make(
            "gymnasium_robotics:FrankaKitchen-v1",
            tasks_to_complete=["microwave", "kettle", "light switch", "slide cabinet"],
            disable_env_checker=True,
        )
        self._env = env.unwrapped
        self._model, self._data = self._env.model, self._env.data
        self._hand = self._data.site("end_effector")
        self._sketch = mujoco.MjData(self._model)

    def play(self, rng: np.random.Generator, out: np.ndarray) -> None:
        """Fill the rows of `out` with one episode."""
        while not self._attempt(rng, out):
            pass

    def _attempt(self, rng: np.random.Generator, out: np.ndarray) -> bool:
        """Play an episode, and return False if a bump does the fourth target subtask too."""
        plan = [TARGETS[index] for index in rng.permutation(len(TARGETS))[:3]]
        first_knob, second_knob = (KNOBS[index] for index in rng.permutation(len(KNOBS)))
        # In half of the episodes, the three targets come first.
        plan.insert(min(int(rng.integers(6)), 3), first_knob)
        plan.append(second_knob)
        observation, _ = self._env.reset(seed=int(rng.integers(2**32)))
        self._sketch.qpos[ARM] = POSTURE
        leaving = None
        for row in out:
            if plan and self._value(plan[0]) / plan[0].goal > 0.97:
                leaving = plan.pop(0)
            if leaving and plan and self._is_clear_of(leaving):
                leaving = None
            action = self._leave(leaving) if leaving else self._work(plan[0])
            row["observations"] = observation["observation"][POSITIONS]
            row["actions"] = np.clip(rng.normal(action, self._recipe.noise), -1, 1)
            observation, _, did_all_four, _, _ = self._env.step(row["actions"])
            if did_all_four:
                return False
        return True

    def _value(self, subtask: Subtask) -> float:
        return float(self._data.joint(subtask.joint).qpos[int(subtask.joint == "kettle")])

    def _pose(self, subtask: Subtask, lead: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Return the hand's place and axes for holding the thing, `lead` further on its way."""
        joint, place = self._data.joint(subtask.joint), np.array(subtask.place)
        ahead = np.sign(subtask.goal) * lead
        value = self._value(subtask) + ahead
        # The hand points along its z, and its fingers part along its y.
        axes = _rotation((0, 0, 1), subtask.yaw) @ _rotation((1, 0, 0), subtask.pitch)
        axes = axes @ np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])
        if subtask.joint == "kettle":
            place += (joint.qpos[0] + 0.27, value - 0.35, 0)
        elif subtask.joint == "slide_cabinet":
            place += value * joint.xaxis
        else:
            turn = _rotation(joint.xaxis, value)
            place = joint.xanchor + turn @ (place - joint.xanchor)
            axes = turn @ axes if subtask.twists else axes
        return place, axes

    def _offset(self, subtask: Subtask) -> np.ndarray:
        """Return where the hand is from holding the thing: two ways aside, then forwards."""
        place, axes = self._pose(subtask)
        return (self._hand.xpos - place) @ axes

    def _is_clear_of(self, subtask: Subtask) -> bool:
        _, right, forwards = self._offset(subtask)
        return bool(right > 0.6 * subtask.sidestep if subtask.sidestep else forwards < -0.08)

    def _leave(self, subtask: Subtask) -> np.ndarray:
        place, axes = self._pose(subtask)
        is_open = self._data.qpos[FINGERS].mean() > 0.025
        is_out = self._offset(subtask)[2] < -0.06
        way = axes @ (0, is_out * subtask.sidestep, -STANDOFF)
        return self._towards(place + is_open * way, axes, close=False)

    def _work(self, subtask: Subtask) -> np.ndarray:
        """Line up at a distance, go in, then move the thing. The state alone tells which is due."""
        place, axes = self._pose(subtask)
        offset = self._offset(subtask)
        aside = np.linalg.norm(offset[:2])
        if offset[2] > -0.025 and aside < 0.07:
            holds = not subtask.grasps or self._data.qpos[FINGERS].mean() < 0.03
            return self._towards(*self._pose(subtask, holds * subtask.lead), close=subtask.grasps)
        back = STANDOFF * np.clip((aside - 0.02) / 0.06, 0, 1)
        away = np.linalg.norm((place - STANDOFF * axes[:, 2] - self._hand.xpos)[:2])
        place -= back * axes[:, 2]
        if place[2] < OVER_KETTLE and aside > 0.08:
            place[2] = np.clip(place[2] + 2.5 * (away - 0.09), place[2], OVER_KETTLE)
        return self._towards(place, axes, close=False)

    def _towards(self, place: np.ndarray, axes: np.ndarray, *, close: bool) -> np.ndarray:
        """Return the action that turns the joints straight towards those of this pose."""
        turns = 0.6 * (self._joints_for(place, axes) - self._data.qpos[ARM])
        turns /= max(np.abs(turns / FASTEST_TURNS).max(), 1)
        # The servos aim from where the arm is, so it sags unless they also carry its weight.
        weight = self._data.qfrc_bias[ARM] / self._model.actuator_gainprm[ARM, 0]
        return np.r_[(2 * turns + weight) / REACH, [-0.5 if close else 0.5] * 2]

    def _joints_for(self, place: np.ndarray, axes: np.ndarray) -> np.ndarray:
        """Solve for the hand's place and, less strictly, its axes, by damped least squares."""
        model, sketch = self._model, self._sketch
        hand, angles = sketch.site(self._hand.id), sketch.qpos[ARM]
        weights, jacobian = np.repeat([1, 0.1], 3), np.empty((6, model.nv))
        low, high = model.jnt_range[ARM].T
        for _ in range(3):
            mujoco.mj_kinematics(model, sketch)
            mujoco.mj_comPos(model, sketch)
            mujoco.mj_jacSite(model, sketch, jacobian[:3], jacobian[3:], hand.id)
            slopes = weights[:, None] * jacobian[:, ARM]
            error = weights * np.r_[place - hand.xpos, _turn(hand.xmat.reshape(3, 3), axes)]
            pull = slopes.T @ error + HABIT * (POSTURE - angles)
            normal = slopes.T @ slopes + HABIT * np.eye(7)
            step = np.linalg.solve(normal, pull)
            stuck = np.where(step < 0, angles <= low, angles >= high)
            step = np.linalg.solve(normal + np.diag(1e3 * stuck), pull)
            angles[:] = np.clip(angles + _limited(step, 0.6), low, high)
        return angles
