"""The paper's settings for each of its tasks (Baek et al., ICML 2025)."""

from typing import Any

_PAPER: dict[str, Any] = {
    "tdr_width": 512,
    "policy_width": 512,
    "critic_width": 512,
    "q_scale": "value",
    "depth": 3,
    "batch_size": 1024,
    "learning_rate": 3e-4,
    "decay_learning_rate": False,
    "target_rate": 0.005,
    "precision": "float32",
    "inputs": "raw",
    "held_out": 0.0,
    "latent_size": 32,
    "tdr_encoders": 2,
    "near_goals": 0.0,
    "stretch_penalty": 0.0,
    "edges": "nearby",
    "hand_over": 2,
    "objective": "ddpg+bc",
    "iql_expectile": 0.7,
    "pull_back": False,
    "briskness": 0.0,
    "arrival": 0.0,
}

# Each network learns its own image encoder.
END_TO_END: dict[str, Any] = {"image_encoder": "impala", "inputs": "raw", "pull_back": False}

_FROM_PIXELS: dict[str, Any] = END_TO_END | {
    "crop_chance": 0.5,
    "batch_size": 256,
    "tdr_expectile": 0.95,
    "te_threshold": 0.9,
    "tdr_steps": 500_000,
    "policy_steps": 500_000,
}


def _paper(
    *,
    horizon: int,
    alpha: float,
    expectile: float,
    discount: float = 0.99,
    te_threshold: float = 0.99,
    updates: int = 1_000_000,
) -> dict[str, Any]:
    return _PAPER | {
        "horizon": horizon,
        "alpha": alpha,
        "tdr_expectile": expectile,
        "discount": discount,
        "policy_discount": discount,
        "te_threshold": te_threshold,
        "tdr_steps": updates,
        "policy_steps": updates,
    }


def _presets() -> dict[str, dict[str, Any]]:
    tasks = {}
    for size, discount in {"medium": 0.99, "large": 0.99, "giant": 0.995}.items():
        for kind in ("navigate", "stitch"):
            tasks[f"antmaze-{size}-{kind}"] = _paper(
                horizon=8, alpha=1, expectile=0.999, discount=discount
            )
            tasks[f"humanoidmaze-{size}-{kind}"] = _paper(
                horizon=32, alpha=0.1, expectile=0.95, discount=discount
            )
    for size in ("medium", "large"):
        tasks[f"antmaze-{size}-explore"] = _paper(horizon=8, alpha=0.01, expectile=0.999)
    tasks["scene-play"] = _paper(horizon=48, alpha=1, expectile=0.999)
    for task in [task for task in tasks if task.startswith(("antmaze", "scene"))]:
        tasks[f"visual-{task}"] = tasks[task] | _FROM_PIXELS
    tasks["visual-scene-play"]["horizon"] = 24
    # The authors' threshold here is one vertex, which no path to the goal is as short as.
    tasks["kitchen-partial"] = _paper(
        horizon=48, alpha=10, expectile=0.95, te_threshold=0.9, updates=500_000
    ) | {"hand_over": 0}
    return {f"paper/{task}": settings for task, settings in sorted(tasks.items())}


PRESETS = _presets()
