"""The one place that picks a kind for each slot, says why, and refuses what cannot work together.

A choice is kept as settings, so `assign` finds the same kinds again for a saved agent.
"""

from dataclasses import replace
from typing import Any

from gas_gym.config import GASConfig
from gas_gym.controllers.base import Controller
from gas_gym.controllers.chunks.kind import Chunks
from gas_gym.controllers.manoeuvres.kind import Manoeuvres, model_error
from gas_gym.controllers.odometry import Odometry
from gas_gym.controllers.one_step import OneStep
from gas_gym.data.arrays import is_image
from gas_gym.data.dataset import Dataset
from gas_gym.data.sampling import evenly
from gas_gym.dynamics.model import dynamics_settings
from gas_gym.dynamics.past import steps_that_matter
from gas_gym.dynamics.roles import FEWEST_UPDATES, Survey, survey
from gas_gym.encoders.base import Encoder
from gas_gym.encoders.custom import CustomEncoder
from gas_gym.encoders.history import added_to
from gas_gym.encoders.images.end_to_end import EndToEndEncoder
from gas_gym.encoders.images.light import LightEncoder
from gas_gym.encoders.learned.evidence import (
    steered_share,
    steps_that_show,
    why_not_columns,
    why_not_slow_features,
)
from gas_gym.encoders.learned.kind import LearnedEncoder
from gas_gym.encoders.past import History
from gas_gym.encoders.things.kind import ThingEncoder, things_in
from gas_gym.errors import GASValueError
from gas_gym.model import Model
from gas_gym.networks.policy_kwargs import PolicyKwargs
from gas_gym.preprocessing.actions import ActionScale
from gas_gym.preprocessing.origins import origin_of
from gas_gym.preprocessing.targets import find_targets
from gas_gym.presets import END_TO_END
from gas_gym.routes.base import RouteModel
from gas_gym.routes.events.kind import EventSearch
from gas_gym.routes.events.recorded import EventGraph, find_events
from gas_gym.routes.places.nearby import PaperGraph
from gas_gym.routes.places.observed import ObservedGraph
from gas_gym.training_data import TrainingData
from gas_gym.utils.frames import is_image_shaped

# Of the steps in ψ: what the body's own moves must explain, for the actor to steer by them.
_LEAST_EXPLAINED = 0.1
# Of the slow columns' moves. Actions explain less through a gait, where a history halves success
# and critics make the actor slower than cloning does.
_NO_GAIT = 0.5
# Of a mean step: the median error up to which a search in the model does not just find its flaws.
_TRUSTED_ERROR = 0.15
_IN_IMAGES = "the observation shows no things that lie still while a body moves"
_OF_THINGS = "the things are objects"
_NO_OBJECTS_IN_IMAGES = (
    "In images, search=True and inputs='objects' need the encoder of things. Leave them unset, or "
    "leave out things=False and the settings of other encoders."
)


def entries_of(dataset: Dataset) -> Encoder:
    """Return the dataset's entries, as columns."""
    state = dataset.observations
    entries = state if isinstance(state, dict) else {"observation": state}
    shapes = {key: entries[key].shape[1:] for key in sorted(entries)}
    origins = {key: found for key in shapes if (found := origin_of(entries[key])) is not None}
    return Encoder(
        shapes,
        dataset.goal_key,
        tuple(key for key in shapes if is_image(entries[key])),
        names=dataset.column_names,
        ignored=dataset.ignore,
        origins=origins,
        goal_origin=origin_of(dataset.achieved_goals),
    )


def with_extractor(config: GASConfig, entries: Encoder, networks: PolicyKwargs) -> GASConfig:
    """A user's extractor of images is learned end to end, as the paper's is."""
    if not (networks.features_extractor_class and entries.images):
        return config
    if config.inputs == "objects":
        raise GASValueError(_NO_OBJECTS_IN_IMAGES)
    return config.replace(**END_TO_END)


def new_encoder(entries: Encoder, config: GASConfig, networks: PolicyKwargs) -> Encoder:
    """Return an encoder of these entries that has learned nothing."""
    kind = CustomEncoder if networks.features_extractor_class else Encoder
    if entries.images:
        kind = EndToEndEncoder if config.image_encoder == "impala" else LightEncoder
    kind = ThingEncoder if config.things else kind
    return (LearnedEncoder if config.learned_encoder else kind)(**entries.described())


def resolve_encoder(data: TrainingData) -> None:
    """Give the model an encoder that learns its state, if the data calls for one."""
    if not _with_things(data):
        _with_learned(data)


def _may_have_things(model: Model, config: GASConfig) -> bool:
    of_others = config.learned_encoder, config.odometry, config.image_details, config.history
    is_plain = config.inputs in (None, "objects") and config.image_encoder == "light"
    is_plain &= config.frame_stack == 1 and not model.policy_kwargs.features_extractor_class
    return bool(model.encoder.images) and is_plain and not any(of_others)


def _with_things(data: TrainingData) -> bool:
    model, config = data.model, data.model.config
    kinds = (
        things_in(data)[1].kinds
        if config.things is not False and _may_have_things(model, config)
        else []
    )
    if not kinds:
        if model.encoder.images and (config.things or config.search or config.inputs == "objects"):
            raise GASValueError(
                "No thing was found in the images. That needs a fixed camera, and objects that lie "
                "still while the body moves. Leave things, search and inputs unset."
            )
        model.config = config.replace(things=False)
        return False
    changes = {"inputs": "objects", "dynamics_steps": model.requested.dynamics_steps}
    model.config = dynamics_settings(config.replace(things=True, learned_encoder=False, **changes))
    model.encoder = new_encoder(model.encoder, model.config, model.policy_kwargs)
    model.reasons["encoder"] = f"{len(kinds)} thing(s) in the frames lie still while the body moves"
    model.reasons["routes"] = _OF_THINGS
    data.forget()
    return True


def _with_learned(data: TrainingData) -> None:
    """The learned encoder is for an observation that is no map of the world without it."""
    model, config, why = data.model, data.model.config, "learned_encoder=True"
    if config.learned_encoder is None:
        why = data.group.broadcast(_why_learned(data)) if _may_learn(model, config) else ""
    if config.learned_encoder is False or not why:
        model.config = config.replace(learned_encoder=False)
        return
    changes = {
        "inputs": config.inputs or "scaled",
        "dynamics_steps": model.requested.dynamics_steps,
    }
    model.config = config.replace(learned_encoder=True, **changes)
    model.encoder = new_encoder(model.encoder, model.config, model.policy_kwargs)
    model.reasons["encoder"] = why
    data.forget()


def _may_learn(model: Model, config: GASConfig) -> bool:
    """Settings that only another encoder has ask for that one."""
    of_others = config.search, config.odometry, config.image_details, config.frame_stack > 1
    is_plain = config.inputs in (None, "scaled") and config.image_encoder == "light"
    return is_plain and not (any(of_others) or model.policy_kwargs.features_extractor_class)


def _why_learned(data: TrainingData) -> str:
    encoder = data.model.encoder
    if any(
        is_image_shaped(shape) for key, shape in encoder.shapes.items() if key not in encoder.images
    ):
        return "the observation holds an image that is not uint8, such as of depth"
    if isinstance(encoder, LightEncoder):
        return why_not_slow_features(data, encoder.slow_features(data)[0]) or ""
    return why_not_columns(data) or ""


def with_history(model: Model, history: History, has_own_goals: bool) -> Encoder:
    """Return the model's encoder, with a history."""
    names = model.action_names or tuple(f"action[{at}]" for at in range(len(model.actions.low)))
    return added_to(model.encoder, history=history, action_names=names, has_own_goals=has_own_goals)


def kinds_of(config: GASConfig) -> tuple[RouteModel, Controller]:
    routes: RouteModel = PaperGraph() if config.edges == "nearby" else ObservedGraph()
    if config.inputs == "objects":
        routes = EventSearch() if config.search else EventGraph()
    if (config.chunk or 1) > 1:
        return routes, Chunks()
    if config.manoeuvres:
        return routes, Manoeuvres()
    return routes, Odometry() if config.odometry else OneStep()


def assign(model: Model, config: GASConfig) -> None:
    model.config = config.replace(pull_back=False) if config.search else config
    model.routes, model.controller = kinds_of(config)


def _may_have_history(config: GASConfig) -> bool:
    return (config.chunk or 1) == 1 and config.image_encoder == "light" and not config.odometry


def _may_search(model: Model, config: GASConfig) -> bool:
    is_plain = not (model.encoder.images or config.learned_encoder) and (config.chunk or 1) == 1
    has_places = config.inputs != "objects" and not config.search and config.edges == "observed"
    return is_plain and has_places and model.actions.is_continuous


def with_manoeuvres(data: TrainingData) -> Model | None:
    """Return the finished model as it would be with the search, if the dynamics can be trusted."""
    model = replace(data.model)
    if model.config.manoeuvres is False or not _may_search(model, model.config):
        return None
    error, gauge = model_error(data), model.gauge()
    is_ready = (model.config.dynamics_steps or 0) >= FEWEST_UPDATES and data.horizon > 1
    is_trusted = is_ready and error < _TRUSTED_ERROR and gauge.columns(gauge.form) is not None
    if not (model.config.manoeuvres or is_trusted):
        return None
    assign(model, model.config.replace(manoeuvres=True))
    why = f"a model predicts held-out steps to {error:.0%}"
    model.reasons = model.reasons | {
        "controller": "manoeuvres=True" if data.model.config.manoeuvres else why
    }
    return model


def refuse_conflicts(model: Model, config: GASConfig) -> None:
    """Raise if the settings ask for kinds that cannot serve this data, or each other."""
    encoder, has_images = model.encoder, bool(model.encoder.images)
    has_chunks = (config.chunk or 1) > 1
    for is_asked, is_possible, problem in (
        (
            config.frame_stack > 1 or config.image_encoder == "impala",
            has_images,
            "frame_stack and image_encoder are for images, and the data has none. Store frames as "
            "uint8, or use settings or a preset for states.",
        ),
        (
            config.search or config.inputs == "objects",
            not has_images or (config.things is not False and _may_have_things(model, config)),
            _NO_OBJECTS_IN_IMAGES,
        ),
        (
            config.things,
            _may_have_things(model, config),
            "things=True needs uint8 images, and makes the whole state itself. So it cannot go "
            "with a features extractor, learned_encoder, history, odometry, frame_stack, "
            "image_details, a paper's preset or inputs other than 'objects'. Leave one unset.",
        ),
        (
            config.history,
            _may_have_history(config) and not (config.search or config.inputs == "objects"),
            "history is for an agent that takes one action at a time, with no search, odometry or "
            "encoder that is learned end to end. Chunks and the search remember the last step "
            "themselves, and the others have frame_stack. Leave it unset.",
        ),
        (
            config.learned_encoder,
            _may_learn(model, config),
            "learned_encoder=True makes the whole state itself, so it cannot go with a features "
            "extractor, search, odometry, frame_stack, image_details, a paper's preset or inputs "
            "other than 'scaled'. Leave one or the other unset.",
        ),
        (
            config.search,
            config.inputs in (None, "objects"),
            "search=True is not possible here: it needs inputs='objects'. Leave it unset.",
        ),
        (
            has_chunks,
            model.actions.is_continuous
            and config.image_encoder != "impala"
            and not config.odometry,
            "A chunk above 1 needs actions in a Box, and cannot go with odometry or with an image "
            "encoder that is learned end to end. Leave chunk unset.",
        ),
        (
            config.manoeuvres,
            _may_search(model, config) and config.dynamics_steps != 0,
            "manoeuvres=True needs a state of plain columns, actions in a Box, the dynamics and "
            "observed edges. It cannot go with images, scans, objects or chunks. Leave it unset.",
        ),
        (
            config.odometry,
            isinstance(encoder, LightEncoder),
            "odometry=True needs images, and the light encoder to tell the body from the place. "
            "Leave odometry unset.",
        ),
    ):
        if is_asked and not is_possible:
            raise GASValueError(problem)


def resolve(data: TrainingData, stage: str, *, resumed: bool = False) -> Any:
    """Pick the kinds that the "tdr" or the "policy" stage needs. For ψ, return the `Survey`."""

    def pick() -> tuple[GASConfig, dict[str, str], Survey | None, Encoder | None, Any]:
        config, found, reasons = model.config, None, {}
        if stage == "tdr":
            config, found, reasons["routes"] = _routes(data)
            found = _targets(data, config, found)
            config, found, why = _history(data, config, found)
            reasons |= {"encoder": why} if why else {}
        changes, reasons["controller"] = _controller(data, config, stage == "policy", resumed)
        config = config.replace(**changes) if stage == "policy" else config
        return (
            config,
            reasons,
            found,
            model.encoder if "encoder" in reasons else None,
            model.targets,
        )

    model = data.model
    config, reasons, found, encoder, targets = data.group.on_rank_zero(pick)
    if (encoder or (targets and stage == "tdr")) and not data.group.is_rank_zero:
        model.encoder, model.targets = encoder or model.encoder, targets
        data.forget()
    assign(model, config)
    model.reasons = reasons | model.reasons if resumed else model.reasons | reasons
    return found


def outlook(data: TrainingData) -> dict[str, dict[str, str]]:
    """Return the `picks` for a new model, as far as they can be told before any network learns."""
    model = data.model
    model.reasons = {"routes": _IN_IMAGES} | model.reasons
    if model.tdr is None:
        resolve_encoder(data)
    if model.tdr is None and model.config.things:
        assign(model, model.config.replace(search=model.config.search is not False))
    elif model.tdr is None and model.encoder.is_modelled:
        resolve(data, "tdr")
    changes, model.reasons["controller"] = _controller(data, model.config, False, False)
    assign(model, model.config.replace(**changes))
    return picks(model)


def _why_encoder(model: Model) -> str:
    if model.policy_kwargs.features_extractor_class:
        return "policy_kwargs gives a features extractor"
    if model.config.image_encoder == "impala":
        return "image_encoder='impala'"
    return "the observation holds " + ("images" if model.encoder.images else "no images")


def _targets(data: TrainingData, config: GASConfig, found: Survey) -> Survey:
    """Have the model learn an action that is a place to go as the way that is left to it."""
    model, held = data.model, data.trajectories
    if config.inputs == "raw" or not (model.encoder.is_modelled and model.actions.is_continuous):
        return found
    rows = evenly(held.rows, 10_000).cpu().numpy()
    steps = data.states[rows], data.states[rows + 1], held.actions[rows].cpu().numpy()
    # A chunk is already relative to where it starts, unless it wraps.
    only_angles = config.inputs == "objects" or (config.chunk or 1) > 1
    model.targets = find_targets(*steps, model.actions, found.encoding, only_angles=only_angles)
    if model.targets is None:
        return found
    data.forget()
    return survey(data, guess=True) if config.inputs == "slow" else found


def _history(
    data: TrainingData, config: GASConfig, found: Survey
) -> tuple[GASConfig, Survey, str | None]:
    """Give the model a history if it needs one, and survey the state that it then has."""
    model, steps, why = data.model, config.history, f"history={config.history}"
    if steps is None and _may_have_history(config) and config.frame_stack == 1:
        if not model.encoder.is_modelled:
            steps, why = steps_that_show(data, 0 if config.learned_encoder else _NO_GAIT)
        elif config.inputs == "slow" and found.is_modelled:
            steps, why = steps_that_matter(data, found.encoding.ignored)
    if not steps:
        return config.replace(history=0), found, None
    history = History.fit(data, found.encoding, steps)
    has_own_goals = model.encoder.is_modelled and data.partial_goals is None
    model.encoder = with_history(model, history, has_own_goals)
    data.forget()
    why = "; ".join(filter(None, [model.reasons.get("encoder"), why]))
    doubted = [start + at for start in (0, found.encoding.size) for at in found.encoding.ignored]
    found = survey(data, guess=config.inputs == "slow", doubted=doubted)
    return config.replace(history=steps), found, why


def _routes(data: TrainingData) -> tuple[GASConfig, Survey, str]:
    model, config = data.model, data.model.config
    may_search = config.search is not False and bool(data.goal_columns().any(axis=1).all())
    if config.search and not may_search:
        raise GASValueError(
            "search=True is not possible here: a partial goal must be made of the state's own "
            "columns. Leave it unset."
        )
    data.check_changes(data.statistics().step)
    found = survey(data, guess=config.inputs in (None, "slow", "objects"))
    why = f"inputs={config.inputs!r}" if model.requested.inputs else _IN_IMAGES
    why = _OF_THINGS if config.things else why
    if config.inputs is None:
        arguments = data.trajectories, data.statistics(found.plain), data.goal_columns()
        events, chunks = find_events(data, found), may_search and model.actions.is_continuous
        suits = not config.history and events.outweigh_body(*arguments, chunks=chunks)
        config = config.replace(inputs="objects" if suits else "slow")
        why = "no objects lie still between moves of a body that is too large to map"
        if suits:
            why = f"{events.objects.sum()} column(s) lie still between {len(events.stops):,} rests"
    refuse_conflicts(model, config)
    if config.inputs == "objects" and not may_search:
        why += ", and search=False" if config.search is False else ", and goals are not columns"
        # A learned ψ takes objects column by column.
        found = found.unencoded([model.encoder.feature_size + at for at in data.dataset.angles])
    return config.replace(search=may_search and config.inputs == "objects"), found, why


def _controller(
    data: TrainingData, config: GASConfig, is_due: bool, resumed: bool
) -> tuple[dict[str, Any], str]:
    """Return the controller's settings, and the reason. Until it `is_due`, that is an outlook."""
    model = data.model
    handles = config.search and model.actions.is_continuous and config.objective != "ddpg+bc"
    chosen = {"chunk": config.chunk or (8 if handles else 1), "odometry": False, "objective": "bc"}
    if chosen["chunk"] > 1:  # type: ignore[operator]
        return chosen, "chunks, since " + (
            "chunk is set" if model.requested.chunk else "it handles objects"
        )
    # Setting the critics' weight asks for them.
    is_weighted = config.alpha is not None or config.q_scale == "value"
    if config.objective:
        chosen["objective"], why = config.objective, f"objective={config.objective!r}"
    elif config.odometry:
        why = "odometry=True"
    elif config.inputs == "objects":
        why = "cloning, since ψ stands still while the body reaches, which leaves critics no reward"
    elif config.learned_encoder:
        why = "cloning, since a step in learned features is too noisy a reward for critics"
    elif config.horizon == 1:
        why = "cloning, since every state is a node, which leaves critics nothing to add"
    elif is_weighted:
        chosen["objective"], why = "ddpg+bc", "DDPG+BC, since the critics are given a weight"
    elif not (is_due or model.encoder.is_modelled):
        why = "DDPG+BC if the actions explain the steps of the frames' features, and else cloning"
    else:
        share = steered_share(data, config.history or 0)
        chosen["objective"] = "ddpg+bc" if share >= _NO_GAIT else "bc"
        why = "DDPG+BC" if share >= _NO_GAIT else "cloning"
        why += f", since the actions explain {share:.0%} of a step, and critics need {_NO_GAIT:.0%}"
    # A checkpoint holds the choice, unless it is older than odometry.
    is_free = chosen["objective"] == "bc" and not (resumed or config.history)
    follows = getattr(model.encoder, "windows", None) and is_free
    chosen["odometry"] = bool(config.odometry)
    if is_due and follows and config.odometry is None:
        trial = Odometry().settings(data, config.replace(**chosen | {"odometry": True}))
        share = Odometry().measured(data, trial).explained()
        chosen["odometry"] = share >= _LEAST_EXPLAINED
        why += f"; the body's own moves explain {share:.0%} of the steps in ψ"
    return chosen, why


def picks(model: Model) -> dict[str, dict[str, str]]:
    """Return each slot's kind and the reason for it."""
    kinds = {"encoder": model.encoder, "routes": model.routes, "controller": model.controller}
    reasons = (
        {"encoder": _why_encoder(model)}
        | model.reasons
        | ({"routes": "edges='nearby'"} if model.routes.joins_nearby else {})
    )
    if model.targets:
        absolute = f"{model.targets.size} of its values are absolute targets"
        reasons["controller"] = "; ".join(filter(None, [reasons.get("controller"), absolute]))
    return {
        slot: {"kind": kind.name, "reason": reasons.get(slot, "its settings fix it")}  # type: ignore[attr-defined]
        for slot, kind in kinds.items()
    }


def new_model(
    entries: Encoder, actions: ActionScale, config: GASConfig, networks: PolicyKwargs, seed: int
) -> Model:
    """Return a model that has learned nothing, with the kinds that its settings already fix."""
    encoder = new_encoder(entries, config, networks)
    return Model(
        encoder, actions, config, config, seed, "", *kinds_of(config), policy_kwargs=networks
    )
