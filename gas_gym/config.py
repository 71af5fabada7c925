"""The settings of the method. The paper's and the default ones are values of one config."""

import dataclasses
import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, Self, get_args, get_origin

from gas_gym.errors import GASValueError
from gas_gym.presets import PRESETS


@dataclass(frozen=True, kw_only=True)
class GASConfig:
    """What to learn and how. A setting left as `None` is derived from the data.

    `docs/settings.md` says how each is derived.

    Example:
        >>> GASConfig(horizon=12).horizon
        12.0
        >>> GASConfig.preset("paper/antmaze-giant-stitch").discount
        0.995
    """

    effort: float = 1.0
    """Trades time for quality: multiplies the derived numbers of updates."""
    horizon: float | None = None
    """H, the distance between subgoals, in steps."""

    # Networks and their optimiser
    depth: int = 3
    """The number of hidden layers in each network."""
    batch_size: int = 256
    """The rows in one update, over all processes."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    decay_learning_rate: bool = True
    """Whether the rate falls to 0 over the second half of each stage."""
    target_rate: float = 0.05
    """How fast the target networks follow the online ones."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the hidden layers in training. "auto" takes bfloat16 on a CPU that has it."""
    inputs: Literal["objects", "slow", "scaled", "raw"] | None = None
    """What ψ sees: the "slow" inputs, the "objects" alone, or all of them, "scaled" or "raw"."""
    held_out: float = 0.02
    """The share of the episodes that is kept from training, for checks."""

    # The data
    mend: bool = True
    """Whether to set glitches aside, and move misplaced actions. "raw" `inputs` never are."""
    dynamics_steps: int | None = None
    """The updates of the model that finds the columns' roles and the forecast. 0 for neither."""
    history: int | None = None
    """How many past actions the state holds, beside the observation's last change. 0 for none."""

    # Sensors
    learned_encoder: bool | None = None
    """Whether the state is a place on a learned map, as scans and cameras that look ahead need."""
    things: bool | None = None
    """Whether the state is where each thing is in a fixed camera's frames, and then the body."""
    encoder_steps: int | None = None
    """The updates of either of those encoders."""

    # Images
    image_encoder: Literal["light", "impala"] = "light"
    """"light" is learned before ψ. "impala" is the paper's, learned with each network."""
    image_steps: int | None = None
    """The light encoder's updates."""
    image_details: int | None = None
    """How many features of each image the light encoder gives the policy."""
    crop_chance: float = 0.0
    """The share of batches whose frames are cropped at random. It needs "impala"."""
    frame_stack: int = 1
    """How many of the latest frames the networks see."""

    # Temporal distance representation
    tdr_steps: int | None = None
    """ψ's updates."""
    tdr_width: int | None = None
    """The width of ψ's hidden layers."""
    latent_size: int = 32
    """The size of a direction: ψ's axes, and one more with `arrival`."""
    discount: float | None = None
    """The TDR's discount."""
    tdr_expectile: float | None = None
    """τ, the TDR's expectile. Higher counts the steps of quicker trajectories."""
    tdr_encoders: int = 1
    """How many encoders train side by side. The first is ψ."""
    stretch_penalty: float = 4.0
    """The weight of the penalty on single steps longer than 1 in ψ."""
    near_goals: float | None = None
    """The weight of a second goal for each row, drawn from those that ψ puts near."""

    # Graph and planner
    te_threshold: float | None = None
    """The least temporal efficiency of a state that goes into the graph."""
    edges: Literal["observed", "nearby"] = "observed"
    """"observed" joins nodes by the data's moves. "nearby" is the paper's graph and planner."""
    hand_over: int = 0
    """Aim at the goal for good once the path has this many nodes or fewer, goal included."""
    search: bool | None = None
    """Among objects, whether to search over events, or to keep to recorded arrangements."""
    goal_tolerance: float | None = None
    """How near a state must be to meet a partial goal, in the goal's units."""

    # Low-level policy
    policy_steps: int | None = None
    """The policy's updates."""
    policy_width: int | None = None
    """The width of the actor's hidden layers."""
    chunk: int | None = None
    """How many actions the actor draws at once, by flow matching. 1 is the paper's actor."""
    samples: int | None = None
    """How many chunks are drawn, for the critic to pick from. With 1 there is no critic."""
    goal_frame: bool | None = None
    """Whether chunks are drawn as if the goal were the one pose that all demonstrations end at."""
    objective: Literal["ddpg+bc", "bc"] | None = None
    """"ddpg+bc", or "bc" to clone with no critics."""
    critic_width: int | None = None
    """The width of the critics' and the value network's hidden layers."""
    q_scale: Literal["slope", "value"] = "slope"
    """What Q is divided by: its mean "slope" in the action, or its mean "value" as in the paper."""
    alpha: float | None = None
    """The weight of cloning against Q."""
    policy_discount: float | None = None
    """The critics' discount, and that of a training subgoal's geometric offset."""
    iql_expectile: float = 0.7
    """The expectile of the value network."""
    pull_back: bool = True
    """Whether the actor also gets the direction pulled back through ψ into the state."""
    odometry: bool | None = None
    """From images, whether the actor follows a heading in the body's own moves, blind to place."""
    manoeuvres: bool | None = None
    """Whether each action comes from a search over short manoeuvres, in a model of the motion."""
    briskness: float = 4.0
    """Speed weighting: rows are cloned in proportion to this power of their speed in ψ.

    The learned encoder goes without, unless `horizon` is 1."""
    arrival: float | None = None
    """The length of a direction's extra axis, which says how near the subgoal is. 0 for none."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = _checked(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)
        if self.image_encoder == "impala" and (self.pull_back or self.inputs != "raw"):
            raise GASValueError(
                "image_encoder='impala' is the paper's method, and needs inputs='raw' and "
                "pull_back=False. Start from a paper/visual-... preset, which sets them."
            )
        if (self.chunk or 1) > 1 and self.objective == "ddpg+bc":
            raise GASValueError(
                "objective='ddpg+bc' is for the actor of one step. Leave chunk or objective unset."
            )
        if self.odometry and (self.objective == "ddpg+bc" or self.image_encoder == "impala"):
            raise GASValueError(
                "odometry=True clones, from the light encoder's features. Leave objective and "
                "image_encoder unset, or odometry."
            )
        if self.crop_chance and self.image_encoder != "impala":
            raise GASValueError(
                "crop_chance needs image_encoder='impala': the light encoder reads the place from "
                "where things are in the frame. Leave it at 0, or use a paper/visual-... preset."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> Self:
        """Return a named set of settings, such as `"paper/antmaze-giant-stitch"`."""
        settings = PRESETS.get(str(name).removesuffix("-v0"))
        if settings is None:
            raise GASValueError(f"There is no preset {name!r}. Choose from: {', '.join(PRESETS)}.")
        return cls().replace(**settings | changes)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some settings changed."""
        names = [field.name for field in dataclasses.fields(self)]
        for name in changes.keys() - names:
            close = difflib.get_close_matches(name, names, n=1)
            fix = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
            raise GASValueError(f"There is no setting {name!r}. {fix}")
        return dataclasses.replace(self, **changes)


# Each range is (lowest, highest, whether the ends themselves are allowed).
_RANGES: Mapping[str, tuple[float, float, bool]] = {
    "effort": (0, 1e4, False),
    "horizon": (1, 1024, True),
    "tdr_width": (1, 4096, True),
    "policy_width": (1, 4096, True),
    "critic_width": (1, 4096, True),
    "depth": (1, 16, True),
    "batch_size": (2, 2**20, True),
    "learning_rate": (0, math.inf, False),
    "target_rate": (1e-6, 1, True),
    "held_out": (0, 0.5, True),
    "dynamics_steps": (0, 1e9, True),
    "history": (0, 64, True),
    "encoder_steps": (1, 1e9, True),
    "image_steps": (1, 1e9, True),
    "image_details": (1, 1024, True),
    "crop_chance": (0, 1, True),
    "frame_stack": (1, 16, True),
    "tdr_steps": (1, 1e9, True),
    "latent_size": (2, 1024, True),
    "discount": (0, 1, False),
    "tdr_expectile": (0, 1, False),
    "tdr_encoders": (1, 8, True),
    "near_goals": (0, 1e6, True),
    "stretch_penalty": (0, 1e6, True),
    "te_threshold": (-1, 1, True),
    "hand_over": (0, 1024, True),
    "goal_tolerance": (0, math.inf, False),
    "policy_steps": (1, 1e9, True),
    "chunk": (1, 64, True),
    "samples": (1, 256, True),
    "alpha": (0, 1e6, True),
    "policy_discount": (0, 1, False),
    "iql_expectile": (0, 1, False),
    "briskness": (0, 32, True),
    "arrival": (0, 1024, True),
}


def _checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the plain Python type of its setting, or raise."""
    kinds = get_args(annotation) or (annotation,)
    if value is None and type(None) in kinds:
        return None
    choices = kinds[0] if get_origin(kinds[0]) is Literal else annotation
    if get_origin(choices) is Literal:
        if isinstance(value, str) and value in get_args(choices):
            return value
        expected = "one of " + ", ".join(map(repr, get_args(choices)))
    elif bool in kinds:
        if isinstance(value, bool):
            return value
        expected = "true or false"
    else:
        low, high, closed = _RANGES[name]
        if isinstance(value, Real) and not isinstance(value, bool):
            number: Any = value
            inside = low <= number <= high if closed else low < number < high
            if inside and (float in kinds or isinstance(value, Integral) or number % 1 == 0):
                return kinds[0](value)
        span = f"from {low:g} to {high:g}" if closed else f"above {low:g} and below {high:g}"
        expected = f"a {'number' if float in kinds else 'whole number'} {span}"
    raise GASValueError(f"The setting {name} must be {expected}, not {value!r}.")


def fill(config: GASConfig, **derived: Any) -> GASConfig:
    """Return `config` with the derived values in place of those that are unset."""
    return config.replace(**{k: v for k, v in derived.items() if getattr(config, k) is None})
