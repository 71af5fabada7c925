"""The end of learning: where the forecast is poor, trying other readings of the data."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from gas_gym.dynamics.contact import ContactSimulator
from gas_gym.dynamics.forecast import Simulator
from gas_gym.dynamics.replay import Replay
from gas_gym.model import Model
from gas_gym.resolve import with_manoeuvres
from gas_gym.routes.places.margins import inner_rows, with_thin_walls
from gas_gym.training.stages import add_graph
from gas_gym.training_data import TrainingData

# A forecast must gain this much to be more than luck, so one this near to 1 is left alone.
_GAIN = 0.04
_LITTLE_TO_RECOVER = 0.9
_MOST_NODES = 2000


def forecaster(data: TrainingData) -> Simulator | Replay:
    """Return a model of the data where one can step the state, and else the data itself."""
    simulator = Simulator if data.model.routes.is_modelled else ContactSimulator
    return simulator(data) if data.model.encoder.is_modelled else Replay(data)


def settled(data: TrainingData, *, may_rebuild: bool) -> Model:
    """Return the finished model with the graph and the actor that do best, and its forecast."""
    simulator, model = forecaster(data), data.model
    if not (model.routes.can_refine and isinstance(simulator, Simulator)):
        return simulator.forecast(model)
    searching = with_manoeuvres(data)
    if searching and model.config.manoeuvres:
        return simulator.forecast(searching.controller.completed(data, searching))
    may_rebuild &= data.horizon > 1 and len(data.graph.nodes) <= _MOST_NODES
    if not (searching or may_rebuild):
        return simulator.forecast(model)
    # Recovery would hide a bad route, so the choice is made without it.
    first = best = simulator.forecast(model, recovers=False)
    if searching and (better := _if_better(data, simulator, first, searching)):
        return better
    others = _other_graphs(data, first) if may_rebuild else iter(())
    while _rate(best) < 1 - _GAIN and (other := next(others, None)):
        other = simulator.forecast(other, recovers=False)
        best = other if _rate(other) > max(_rate(best), _rate(first) + _GAIN) else best
    return simulator.forecast(best) if _rate(best) < _LITTLE_TO_RECOVER else best


def _if_better(
    data: TrainingData, simulator: Simulator, actor: Model, searching: Model
) -> Model | None:
    """Return the model that searches, if it arrives exactly or stays where the actor does not."""
    tolerance, staying = simulator.tolerance(actor, exact=True), simulator.staying()

    def scores(model: Model) -> np.ndarray:
        assert model.forecast is not None
        return np.array([model.forecast.within(tolerance).success_rate, staying(model)])

    if (before := scores(actor)).min() >= 1 - _GAIN:
        return None
    searching = searching.controller.completed(data, searching)
    searching = simulator.forecast(searching, recovers=False)
    after = scores(searching)
    why = (
        f"in the model the search arrives exactly {after[0]:.0%} of the time and stays "
        f"{after[1]:.0%}, and the actor {before[0]:.0%} and {before[1]:.0%}"
    )
    assert searching.forecast is not None
    # Exactness is not worth any trip that the actor would have made.
    as_often = (
        searching.forecast.within(simulator.tolerance(actor)).success_rate >= _rate(actor) - _GAIN
    )
    is_better = as_often and (after - before).sum() > _GAIN
    chosen = searching if is_better else actor
    chosen.reasons = chosen.reasons | {"controller": f"{chosen.reasons.get('controller')}; {why}"}
    return searching if is_better else None


def _rate(model: Model) -> float:
    assert model.forecast is not None
    return model.forecast.success_rate


def _other_graphs(data: TrainingData, model: Model) -> Iterator[Model]:
    """Yield the model with thin walls, then with a finer graph, then with both."""
    graph, horizon = model.graph, model.config.horizon
    assert graph is not None and horizon is not None
    yield _with_walls(data, model)
    if model.requested.horizon is None and horizon > 2:
        finer = copy(data)
        changes = {"horizon": round(0.7 * horizon), "te_threshold": model.requested.te_threshold}
        finer.model = replace(model, config=model.config.replace(**changes))
        add_graph(finer)
        assert finer.model.graph is not None
        other = replace(finer.model, graph=replace(finer.model.graph, pace=graph.pace))
        yield other
        yield _with_walls(data, other)


def _with_walls(data: TrainingData, model: Model) -> Model:
    assert model.graph is not None
    rows = inner_rows(data.trajectories.episode_ends)
    rows = rows[:: 1 + len(rows) // 200_000]
    labels = model.graph.lookup.nearest(data.embeddings[rows])[0]
    graph = with_thin_walls(model.graph, data.places(data.states), labels, rows)
    return replace(model, graph=graph)
