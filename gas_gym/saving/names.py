"""The name under which each tensor is saved. Renaming an attribute must not change a file."""

# Each part of a tensor's path in the code, and what the file calls it.
_RENAMED = {"tdr": "encoder", "extractor": "eyes", "cnns": "lenses"}
_KEPT = (
    *("actor", "critics", "value", "network", "shift", "scale", "step"),
    *("weights", "biases", "norm_gains", "norm_shifts"),
    *("stacks", "dense", "weight", "bias", "mean", "gain", "slow_shift", "slow_weights"),
    *("progress", "networks", "target", "adam", "exp_avg", "exp_avg_sq", "best"),
    *("projection", "unit", "owners", "per_step", "relative", "offset", "width"),
    *("contact", "reach", "compass", "odometer", "body", "bearings"),
    *("noises", "outcome", "temperature", "successors"),
    *("before", "after", "durations", "poses", "low", "high"),
    *("patience", "nearly", "errands", "twins"),
    *("keeps", "takes", "adds", "moved", "pace", "switches", "presses", "checks", "idle"),
)
_SAVED = _RENAMED | {name: name for name in _KEPT}

# The arrays of each part that is not a network, under their attributes' names.
FIELDS = {
    "graph": ("nodes", "states", "edges", "weights", "support", "pace"),
    "coverage": ("scale", "reach"),
    "goal_index": ("goals", "states", "speeds", "anchors", "columns", "scale", "reach"),
}


def saved_name(path: str) -> str:
    """Raises for an attribute that the table lacks. Within a user's module, names are its own."""
    ours, custom, theirs = path.partition(".custom.")
    parts = (part if part.isdigit() else _SAVED[part] for part in ours.split("."))
    return ".".join(parts) + custom + theirs
