"""Every number in an observation suite's budget has a limit, and so does the length of every list."""

from pathlib import Path

import pytest
import tomli_w

from robench.errors import InputError
from robench.specs.suite import load_suite


def leaves(table, path=()):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        elif isinstance(value, int | list | tuple):
            yield (*path, key), value


BUDGET = dict(leaves(load_suite("mujoco-linf").budgets["standard"].model_dump()))


@pytest.mark.parametrize("path", BUDGET, ids=".".join)
def test_a_huge_budget_is_refused_by_its_key(path):
    huge = 10**15 if isinstance(BUDGET[path], int) else [*BUDGET[path][:1], "random"][:1] * 5000
    for key in reversed(path):
        huge = {key: huge}
    Path("suite.toml").write_text(tomli_w.dumps({"attacks": ["random"], "budgets": {"standard": huge}}))
    with pytest.raises(InputError, match=rf"suite.toml: budgets.standard.{'.'.join(path)}"):
        load_suite("suite.toml")


@pytest.mark.parametrize(
    ("name", "settings", "searches"),
    [
        ("wide", "search.steps = 50_000", True),
        ("paper", "search.steps = 50_000", True),
        ("wide", "search.steps = 0", False),
        ("wide", "episodes = 3", False),
        ("paper", "episodes = 3", False),
        ("quick", "episodes = 3", True),
    ],
)
def test_a_budget_of_any_name_searches_if_it_gives_the_search_steps(name, settings, searches):
    Path("suite.toml").write_text(f'attacks = ["random"]\n[budgets.{name}]\n{settings}')
    assert ("search" in load_suite("suite.toml").budget(name).more_attacks) == searches
