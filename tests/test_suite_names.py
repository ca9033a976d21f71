"""Tables of a suite file whose names are mistyped."""

from pathlib import Path

import pytest

import robench
from robench.specs.faults import load_either
from robench.specs.poison import load_poison_suite
from robench.studies.request import open_suite
from tests.support import TRACK, tracker

POISON = 'kind = "poison"\ntasks = [{ env = "Hopper-v5" }]\nagents.plain = {}\n'
KINDS = [(load_either, 'attacks = ["random"]\n'), (load_either, "faults.delay = {}\n"), (load_poison_suite, POISON)]


def written(text):
    Path("suite.toml").write_text(text)
    return "suite.toml"


@pytest.mark.parametrize(("load", "start"), KINDS)
@pytest.mark.parametrize(
    ("typed", "meant"),
    [("Standard", "standard"), ("standrad", "standard"), ('"quick "', "quick"), ("ful", "full"), ("papre", "paper")],
)
def test_a_mistyped_budget_is_refused(load, start, typed, meant):
    with pytest.raises(robench.InputError, match=rf"write \[budgets.{meant}\]"):
        load(written(f"{start}budgets.{typed}.episodes = 50"))


@pytest.mark.parametrize("name", ["ci", "nightly", "quick2", "fuller", "standard_long", "fast"])
def test_a_budget_with_a_name_of_its_own_is_used(name):
    suite = load_either(written(f'attacks = ["random"]\nbudgets.{name}.episodes = 7'))
    assert suite.budget(name).episodes == 7


def test_a_mistyped_poison_is_refused():
    with pytest.raises(robench.InputError, match=r"write \[poisons.flip-scattered\]"):
        load_poison_suite(written(f"{POISON}poisons.flip_scattered = {{}}"))


def test_a_pattern_that_matches_no_agent_of_the_zoo_is_refused():
    with pytest.raises(robench.InputError, match="matches 'Convex'"):
        open_suite(written('attacks = ["random"]\nzoo = ["plain", "Convex"]'))


def test_published_figures_under_a_mistyped_name_are_refused():
    task = f'env = "{TRACK}", eps = 1, scale.state = 1, published.User.clean = 3'
    with pytest.raises(robench.InputError, match="write it as 'user'"):
        robench.run(written(f'attacks = ["random"]\ntasks = [{{ {task} }}]'), agent=tracker(), env=TRACK, jobs=1)
