"""What an agent holds, as plain values."""

import dataclasses
from typing import Any

from gas_gym.model import Model
from gas_gym.resolve import picks


def summarise(model: Model) -> dict[str, Any]:
    settings, requested = dataclasses.asdict(model.config), dataclasses.asdict(model.requested)
    ignored = [] if model.tdr is None else model.tdr.ignored_columns
    own = range(model.encoder.size)[model.encoder.own_columns]
    ignored = [column for column in ignored if column in own]
    names = model.encoder.column_names() if ignored else []
    return {
        "stages": list(model.finished),
        "seed": model.seed,
        "updates": model.updates,
        "kinds": picks(model),
        "state": {key: list(shape) for key, shape in model.encoder.shapes.items()},
        "ignored_by_tdr": [names[column] for column in ignored],
        "columns": list(map(dataclasses.asdict, model.described_columns())) if model.tdr else [],
        "forecast": model.forecast and model.forecast.success_rate,
        "forecast_tolerance": model.forecast and model.forecast.tolerance,
        "action_space": str(model.actions.space),
        "period": model.period,
        "notes": model.notes,
        "goal_key": model.encoder.goal_key,
        "partial_goal_size": model.goal_index and model.goal_index.goals.shape[1],
        "nodes": model.graph and len(model.graph.nodes),
        "edges": model.graph and len(model.graph.edges),
        "policy_kwargs": model.policy_kwargs.saved(),
        "settings": settings,
        "derived": {name: value for name, value in settings.items() if value != requested[name]},
        "health": [dataclasses.asdict(check) | {"ok": check.ok} for check in model.health],
        "data_fingerprint": model.fingerprint,
    }


def describe(model: Model) -> str:
    """Return the main facts, in one line."""
    shapes = dict(model.encoder.shapes)
    parts = [
        f"observations {shapes['observation'] if list(shapes) == ['observation'] else shapes}",
        f"actions {model.actions.space.shape or 'discrete'}",
        f"learned {' + '.join(model.finished) or 'nothing yet'}",
    ]
    if model.graph is not None:
        parts.append(f"{len(model.graph.nodes):,} nodes, horizon {model.config.horizon:g}")
    if model.forecast:
        parts.append(f"forecast {model.forecast.success_rate:.0%}")
    if model.health:
        failed = " + ".join(check.name for check in model.health if not check.ok)
        parts.append(f"failed the health check {failed}" if failed else "healthy")
    return ", ".join(parts)
