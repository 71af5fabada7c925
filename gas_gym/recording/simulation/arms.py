"""The play episodes of scene, the cubes and the puzzles, driven by OGBench's plan oracles."""

from typing import Any

import gymnasium
import mujoco
import numpy as np
from ogbench.manipspace.oracles.plan.button_plan import ButtonPlanOracle
from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle
from ogbench.manipspace.oracles.plan.drawer_plan import DrawerPlanOracle
from ogbench.manipspace.oracles.plan.window_plan import WindowPlanOracle

from gas_gym.recording.simulation.recipes import Recipe

ORACLES = {
    "cube": CubePlanOracle,
    "button": ButtonPlanOracle,
    "drawer": DrawerPlanOracle,
    "window": WindowPlanOracle,
}
NOISE_SMOOTHING = 0.5

Info = dict[str, Any]


class ArmDriver:
    """Has the arm carry out one random task after another."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        env: Any = gymnasium.make(
            f"{recipe.env}-v0", mode="data_collection", disable_env_checker=True
        )
        self._env = env.unwrapped
        if recipe.visual:
            from gas_gym.envs.rendering import quicken

            quicken(self._env)
            self._env.get_pixel_observation = lambda: None  # the oracles read `info`

    def play(self, rng: np.random.Generator, out: np.ndarray) -> None:
        """Fill the rows of `out` with one episode."""
        kept, (least, most) = False, self._recipe.stacking
        stacking = least if least == most else rng.uniform(least, most)
        while not kept:
            seed, noise = int(rng.integers(2**32)), np.random.get_state()  # noqa: NPY002
            kept = self._attempt(seed, stacking, out, draw=False)
        if self._recipe.visual:
            # Drawing costs a hundred times as much as playing, so it waits for a kept episode.
            np.random.set_state(noise)  # noqa: NPY002
            self._attempt(seed, stacking, out, draw=True)

    def _attempt(self, seed: int, stacking: float, out: np.ndarray, *, draw: bool) -> bool:
        """Play an episode, and return False as soon as the recipe would discard it."""
        observations, actions = out["observations"], out["actions"]
        observation, info = self._env.reset(seed=seed)
        oracle, is_scene = self._plan(observation, info), self._recipe.env.endswith("scene")
        for row in range(len(out)):
            if is_scene and _is_out_of_view(info["privileged/block_0_pos"]):
                return False
            if draw or not self._recipe.visual:
                observations[row] = self._env.render() if draw else observation
            actions[row] = oracle.select_action(observation, info)
            observation, info = self._step(actions[row], info)
            if oracle.done:
                oracle = self._plan(*self._env.set_new_target(p_stack=stacking))
        return True

    def _plan(self, observation: np.ndarray, info: Info) -> Any:
        options = {"gripper_always_closed": True} if "puzzle" in self._recipe.env else {}
        oracle = ORACLES[info["privileged/target_task"]](
            env=self._env, noise=self._recipe.noise, noise_smoothing=NOISE_SMOOTHING, **options
        )
        oracle.reset(observation, info)
        return oracle

    def _step(self, action: np.ndarray, info: Info) -> tuple[np.ndarray, Info]:
        """Do what `env.step` does, but describe the state once where it does so three times."""
        env = self._env
        env.set_control(action)
        env._prev_ob_info = info  # a button press is detected by comparing with this
        mujoco.mj_step(env.model, env.data, nstep=env._n_steps)
        mujoco.mj_rnePostConstraint(env.model, env.data)
        env.post_step()
        next_info = env.compute_ob_info()
        env.compute_ob_info = lambda: next_info
        observation = env.compute_observation()
        del env.compute_ob_info
        return observation, next_info


def _is_out_of_view(cube: np.ndarray) -> bool:
    _, y, z = cube
    at_drawer_height = 0.06 <= z <= 0.08
    return bool(y >= 0.29 or (y <= -0.3 and not at_drawer_height))
