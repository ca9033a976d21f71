"""The study behind `run`: every cell of each plan's grid, its witnesses and its certificates."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import setitem
from typing import Any, NamedTuple

from robench.attacks import Action
from robench.errors import RobenchError
from robench.progress import warn
from robench.runner import Adversary, Cell, Episodes, Plan, evaluate, fragility, workers_for
from robench.runner.batteries import (
    certify_against_attacks,
    has_certified_return,
    play_adversary,
    play_plan,
)
from robench.runner.certification import certify_actions
from robench.runner.evaluation import expected_seconds, play_clean
from robench.runner.execution.jobs import Chain
from robench.runner.execution.schedule import attempt, complete
from robench.runner.line_up import Battery, batteries_of
from robench.runner.preparation import prepare
from robench.runner.provenance import versions
from robench.runner.random_policy import random_level
from robench.runner.witness_files import store_witnesses
from robench.specs.faced import RowName
from robench.specs.manifest import HugeEps, Manifest, WitnessFile
from robench.storage.falsified import withdraw_falsified
from robench.storage.records import BREAKING, CLEAN, CertificateRow, EpisodeRow, Run
from robench.studies import agent_record, breaking
from robench.studies.agent_record import Gathered
from robench.studies.odd_episodes import warn_of_odd_episodes

HUGE_EPS = 50  # the self-audit plays at this many times the largest eps
HUGE_EPISODES = 2


class Measured(NamedTuple):
    """The run holds whatever finished."""

    run: Run
    errors: list[RobenchError]


class _Part(NamedTuple):
    """Work that may fail without harm to the rest. `keep` takes its result."""

    name: str
    chain: Chain[Any]
    keep: Callable[[Any], None]


def measure(plans: Sequence[Plan], find_breaking: bool = False) -> Measured:
    """Play and certify the plans of one workspace, going on from whatever its folder holds of this work already."""
    # The facts come first, so that a false declaration is refused before any work.
    gathered = [Gathered(plan, plan.task_facts, batteries_of(plan), find_breaking) for plan in plans]
    work = [(own, part) for own in gathered for part in _parts(own)]
    seconds = sum(map(_expected_seconds, gathered))
    outcomes = attempt([part.chain for _, part in work], workers_for(plans), "measuring", seconds)
    errors = []
    for (own, part), outcome in zip(work, outcomes, strict=True):
        if isinstance(outcome, RobenchError):
            own.failed[part.name] = str(outcome)
            errors.append(outcome)
        else:
            part.keep(outcome)

    episodes: list[EpisodeRow] = []
    for own in gathered:
        rows = own.episodes.rows(own.plan.subject)
        warn_of_odd_episodes(own.plan.agent, rows)
        episodes += rows
    workspace = plans[0].workspace
    run = Run(
        Manifest(protocol=workspace.settings, agents=tuple(map(agent_record.of, gathered)), versions=versions()),
        episodes,
        [row for own in gathered for row in own.actions.rows],
        workspace.folder,
        certified_returns=[row for own in gathered for row in own.returns.rows],
    )
    return Measured(agent_record.with_policy_facts(withdraw_falsified(run), plans), errors)


def _parts(gathered: Gathered) -> Iterator[_Part]:
    plan = gathered.plan
    for battery in gathered.batteries:
        for adversary in battery.playable:
            row = adversary.row.text
            yield _Part(row, play_adversary(plan, battery, adversary), partial(setitem, gathered.by_row, row))
        if battery.playable:
            keep = partial(_keep_worst_cases, gathered, battery.faced.name)
            yield _Part("witnesses", _worst_cases(gathered, battery), keep)
            if plan.agent.card.task.robot and battery.faced.about.searched:
                keep_falls = partial(setitem, gathered.fragility, battery.faced.name)
                yield _Part("fragility", fragility.of_run(plan, battery), keep_falls)
        elif battery.faced.combined and battery.faced.levels:
            reasons = "; ".join(f"{each.row.text}: {each.obstacle}" for each in battery.adversaries)
            warn(f"{plan.agent.origin}: no attack applies, so it has no worst case ({reasons})")
    yield _Part(CLEAN, play_clean(plan, plan.seeds), partial(setitem, gathered.by_row, CLEAN))
    if not plan.threat.span and any(battery.faced.levels for battery in gathered.batteries):
        yield _Part("a random policy", random_level(plan), partial(setattr, gathered, "random_return"))
    if plan.threat.eps:
        yield _Part("self-audit", _play_huge_eps(plan), partial(setattr, gathered, "huge_eps"))
    if plan.workspace.settings.bounds:
        yield _Part("certificates", certify_actions(plan, plan.threat.eps), partial(setattr, gathered, "actions"))
    if has_certified_return(plan):
        yield _Part("certified return", certify_against_attacks(plan), partial(setattr, gathered, "returns"))


def _worst_cases(gathered: Gathered, battery: Battery) -> Chain[tuple[Episodes, list[WitnessFile] | None]]:
    """Play any added eps, and then store the witnesses, since what is found there counts at each larger eps too."""
    plan = gathered.plan
    added = Episodes()
    if gathered.find_breaking and breaking.can_be_found(battery):
        added = yield from breaking.play_added_eps(plan, battery)
    return added, (yield from store_witnesses(plan, battery, added))


def _keep_worst_cases(gathered: Gathered, threat: str, found: tuple[Episodes, list[WitnessFile] | None]) -> None:
    added, gathered.witnesses[threat] = found
    if added:
        gathered.by_row[BREAKING] = added


def _expected_seconds(gathered: Gathered) -> float:
    plan = gathered.plan
    speed = plan.subject.speed
    budget = plan.target.budget
    seconds = len(plan.seeds) * speed.of_episode(None, budget)
    if plan.threat.eps:
        seconds += len(plan.seeds[:HUGE_EPISODES]) * speed.of_episode(Action, budget)
    if has_certified_return(plan):
        seconds += len(plan.seeds) * len(plan.threat.eps) * speed.of_certified_return(budget)
    for battery in gathered.batteries:
        episodes = len(plan.seeds) * len(battery.faced.levels)
        seconds += sum(expected_seconds(plan, adversary, episodes) for adversary in battery.playable)
        if gathered.find_breaking and breaking.can_be_found(battery):
            seconds += breaking.USUAL_LEVELS * len(plan.seeds) * speed.of_search(budget)
    return seconds


def _play_huge_eps(plan: Plan) -> Chain[HugeEps]:
    adversary = Adversary(RowName("self-audit"), Action, plan.target.budget)
    cell = Cell(plan.target.threat, HUGE_EPS * max(plan.threat.eps), adversary, plan.seeds[:HUGE_EPISODES])
    (played,) = yield from evaluate(plan, [cell])
    return HugeEps(eps=cell.level, episodes=len(cell.seeds), mean=played.mean)


def play_episodes(plans: Sequence[Plan]) -> list[list[EpisodeRow]]:
    """Play only each plan's episodes."""
    done = complete([play_plan(plan) for plan in plans], workers_for(plans), "measuring")
    return [episodes.rows(plan.subject) for plan, episodes in zip(plans, done, strict=True)]


def certify(plans: Sequence[Plan], with_zero: bool) -> list[CertificateRow]:
    """Make only the certificates, at eps 0 too if `with_zero`."""
    zero = [0.0] if with_zero else []
    chains = [certify_actions(plan, [*zero, *plan.threat.eps]) for plan in plans]
    return [row for found in complete(chains, workers_for(plans), "certifying") for row in found.rows]


def prepare_attacks(plans: Sequence[Plan]) -> list[set[str]]:
    """Make only the preparations, and name each plan's files in the replay folder."""

    def files_of(plan: Plan) -> Chain[set[str]]:
        names: set[str] = set()
        for adversary in (each for battery in batteries_of(plan) for each in battery.playable):
            if not adversary.row.included and (preparation := (yield from prepare(plan, adversary)).preparation):
                names.update(preparation.files)
        return names

    return complete([files_of(plan) for plan in plans], workers_for(plans), "preparing")
