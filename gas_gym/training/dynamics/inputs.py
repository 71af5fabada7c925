"""Choosing what ψ is about, places or objects, once the columns have been surveyed."""

from gas_gym.config import GASConfig, fill
from gas_gym.errors import GASValueError
from gas_gym.networks.tdr import LinearTDR
from gas_gym.objects.events import Events
from gas_gym.objects.grouping import linear_tdr
from gas_gym.training.data import TrainingData
from gas_gym.training.dynamics.columns import Survey, survey


def read_columns(data: TrainingData) -> tuple[GASConfig, Survey]:
    """Return the settings with `inputs` chosen, and what the networks get for each column."""
    model = data.model
    found = survey(data, guess=model.config.inputs in (None, "slow", "objects"))
    config = model.config
    if not data.statistics(found.plain).step.any():
        raise GASValueError("Every column that moves is in ignore=. Leave some to learn from.")
    may_search = config.search is not False and not _why_no_search(data)
    if config.inputs is None:
        arguments = data.trajectories, data.statistics(found.plain), data.goal_columns()
        chunks = may_search and model.takes_chunks
        suits = find_events(data, found).outweigh_body(*arguments, chunks=chunks)
        config = config.replace(inputs="objects" if suits else "slow")
    if config.search and (
        problem := _why_no_search(data)
        or (config.inputs != "objects" and "it needs inputs='objects'")
    ):
        raise GASValueError(f"search=True is not possible here: {problem}. Leave it unset.")
    config = config.replace(search=may_search and config.inputs == "objects")
    if config.inputs == "objects" and not config.search:  # A learned ψ takes them column by column.
        found = found.unencoded([model.layout.feature_size + at for at in data.dataset.angles])
    return config, found


def _why_no_search(data: TrainingData) -> str | None:
    if data.model.layout.images or data.model.policy_kwargs.features_extractor_class:
        return "the search reads the state's own columns, not images or an extractor's features"
    if not data.goal_columns().any(axis=1).all():
        return "a partial goal must be made of the state's own columns"
    return None


def objects_tdr(data: TrainingData, found: Survey) -> tuple[GASConfig, LinearTDR]:
    events, encoding = data.events.required(finished=False), found.encoding.to(data.device)
    statistics = data.statistics(found.plain), data.statistics(encoding)
    tdr = linear_tdr(events, data.trajectories, *statistics, encoding, data.in_goals)
    config = fill(data.model.config, horizon=min(float(tdr.unit), 1024))
    # A direction must say how far to go, and the actor reads it as it is.
    fixed = {"latent_size": tdr.size + 1, "pull_back": False, "tdr_steps": None}
    return config.replace(arrival=config.arrival or config.horizon, **fixed), tdr.cpu()


def find_events(data: TrainingData, found: Survey) -> Events:
    return Events.find(data.trajectories, data.statistics(found.plain), data.goal_columns())
