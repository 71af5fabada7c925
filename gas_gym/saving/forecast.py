"""The forecast's part of a file."""

from collections.abc import Mapping
from typing import Any

from gas_gym.graph.trials import Trials
from gas_gym.model import Forecast
from gas_gym.saving.container import Arrays
from gas_gym.saving.reader import Reader
from gas_gym.utils.tolerance import Tolerance


def saved_forecast(forecast: Forecast, arrays: Arrays) -> dict[str, Any]:
    """Add its episodes' offsets to the arrays, and return the rest of it."""
    # JSON's keys are sorted when it is written, and these have an order of their own.
    stated = forecast.tolerance and list(forecast.tolerance.items())
    own = {"successes": forecast.successes, "failures": forecast.failures, "tolerance": stated}
    if (trials := forecast.trials) is None:
        return own
    arrays["forecast.offsets"] = trials.offsets
    kept = {name: getattr(trials, name) for name in ("names", "causes", "mean_steps")}
    return own | {"trials": kept | {"tolerance": trials.tolerance.saved()}}


def read_forecast(saved: Mapping[str, Any], reader: Reader) -> Forecast:
    """Formats before 7 have only the counts."""
    failures = {str(why): reader.count(count) for why, count in dict(saved["failures"]).items()}
    stated = {str(name): float(width) for name, width in saved.get("tolerance") or ()}
    trials = None
    if own := saved.get("trials"):
        names, causes = (tuple(map(str, own[key])) for key in ("names", "causes"))
        tolerance = Tolerance.restored(own["tolerance"])
        offsets = reader.take("forecast.offsets", (len(causes), None, len(names)))
        assert offsets.size and len(tolerance.widths) == len(names)
        trials = Trials(names, tolerance, offsets, causes, float(own["mean_steps"]))
    forecast = Forecast(reader.count(saved["successes"]), failures, stated or None, trials)
    assert forecast.episodes
    return forecast
