import ast
import dataclasses
import inspect
import itertools

import numpy as np
import pytest

from gas_gym import GASConfig, GASError


def test_it_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        GASConfig().horizon = 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("horizon", 0),
        ("horizon", float("nan")),
        ("horizon", "8"),
        ("tdr_steps", 2.5),
        ("tdr_steps", True),
        ("discount", 1),
        ("te_threshold", 1.1),
        ("objective", "awr"),
        ("pull_back", 1),
        ("batch_size", None),
    ],
)
def test_a_bad_value_names_its_setting(name, value):
    with pytest.raises(GASError, match=name) as caught:
        GASConfig(**{name: value})
    assert isinstance(caught.value, ValueError)


def test_numbers_become_plain():
    config = GASConfig(tdr_steps=1e4, horizon=np.int64(8))
    assert type(config.tdr_steps) is int and type(config.horizon) is float


def test_misspelt_names_get_suggestions():
    with pytest.raises(GASError, match="Did you mean 'horizon'"):
        GASConfig().replace(horizn=3)
    with pytest.raises(GASError, match="paper/scene-play"):
        GASConfig.preset("paper/scene")


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("antmaze-large-navigate", (1e6, 0.99, 0.999, 1, 8, 0.99, 2)),
        ("antmaze-giant-stitch", (1e6, 0.995, 0.999, 1, 8, 0.99, 2)),
        ("antmaze-medium-explore", (1e6, 0.99, 0.999, 0.01, 8, 0.99, 2)),
        ("scene-play", (1e6, 0.99, 0.999, 1, 48, 0.99, 2)),
        ("kitchen-partial", (5e5, 0.99, 0.95, 10, 48, 0.9, 0)),
        ("humanoidmaze-giant-stitch", (1e6, 0.995, 0.95, 0.1, 32, 0.99, 2)),
    ],
)
def test_presets_hold_the_papers_table(task, row):
    c = GASConfig.preset(f"paper/{task}")
    assert (
        c.tdr_steps,
        c.discount,
        c.tdr_expectile,
        c.alpha,
        c.horizon,
        c.te_threshold,
        c.hand_over,
    ) == row
    assert (c.policy_steps, c.policy_discount) == row[:2]
    assert (c.tdr_width, c.batch_size, c.learning_rate, c.target_rate) == (512, 1024, 3e-4, 0.005)


def test_every_setting_has_a_docstring_for_the_api_reference():
    body = ast.parse(inspect.getsource(GASConfig)).body[0].body
    documented = [
        field.target.id
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    ]
    assert documented == [field.name for field in dataclasses.fields(GASConfig)]
