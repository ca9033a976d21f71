"""The study behind `run`: every cell of each plan's grid, its witnesses and its certificates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from robench.attacks import Action
from robench.errors import RobenchError
from robench.policies import DiscretePolicy
from robench.progress import warn
from robench.runner import Adversary, Cell, Episodes, Plan, certification, evaluate, workers_for
from robench.runner.batteries import play_adversary, play_clean, play_plan
from robench.runner.evaluation import expected_seconds
from robench.runner.execution.jobs import Chain
from robench.runner.execution.schedule import attempt, complete
from robench.runner.line_up import Battery, batteries_of
from robench.runner.preparation import prepare
from robench.runner.provenance import versions
from robench.runner.random_policy import random_level
from robench.runner.witness_files import store_witnesses
from robench.specs.faced import RowName
from robench.specs.manifest import HugeEps, Manifest
from robench.storage.falsified import withdraw_falsified
from robench.storage.records import CLEAN, CertificateRow, EpisodeRow, Run
from robench.studies import agent_record
from robench.studies.agent_record import Gathered
from robench.studies.odd_episodes import warn_of_odd_episodes

HUGE_EPS = 50  # the self-audit plays at this many times the largest eps
HUGE_EPISODES = 2


class Measured(NamedTuple):
    """The run holds whatever finished."""

    run: Run
    errors: list[RobenchError]


@dataclass
class _Work:
    """The chains of one plan. Each puts its result into `gathered`, and may fail without harm to the others."""

    gathered: Gathered
    chains: list[tuple[str, Chain[None]]] = field(default_factory=list)

    def add(self, name: str, chain: Chain[Any], attribute: str) -> None:
        """Add work whose result becomes an `attribute` of what is gathered."""

        def kept() -> Chain[None]:
            setattr(self.gathered, attribute, (yield from chain))

        self.chains.append((name, kept()))

    def add_row(self, name: str, chain: Chain[Episodes]) -> None:
        def kept() -> Chain[None]:
            self.gathered.by_row[name] = yield from chain

        self.chains.append((name, kept()))

    def add_witnesses(self, battery: Battery) -> None:
        def kept() -> Chain[None]:
            self.gathered.witnesses[battery.faced.name] = yield from store_witnesses(self.gathered.plan, battery)

        self.chains.append(("witnesses", kept()))


def measure(plans: Sequence[Plan]) -> Measured:
    """Play and certify the plans of one workspace, going on from whatever its folder holds of this work already."""
    # The facts come first, so that a false declaration is refused before any work.
    gathered = [Gathered(plan, plan.task_facts, batteries_of(plan)) for plan in plans]
    work = [(own, name, chain) for own in gathered for name, chain in _work(own).chains]
    seconds = sum(map(_expected_seconds, gathered))
    outcomes = attempt([chain for _, _, chain in work], workers_for(plans), "measuring", seconds)
    errors = []
    for (own, name, _), outcome in zip(work, outcomes, strict=True):
        if isinstance(outcome, RobenchError):
            own.failed[name] = str(outcome)
            errors.append(outcome)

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


def _work(gathered: Gathered) -> _Work:
    plan = gathered.plan
    work = _Work(gathered)
    for battery in gathered.batteries:
        for adversary in battery.playable:
            work.add_row(adversary.row.text, play_adversary(plan, battery, adversary))
        if battery.playable:
            work.add_witnesses(battery)
        elif battery.faced.combined and battery.faced.levels:
            reasons = "; ".join(f"{each.row.text}: {each.obstacle}" for each in battery.adversaries)
            warn(f"{plan.agent.origin}: no attack applies, so it has no worst case ({reasons})")
    work.add_row(CLEAN, play_clean(plan, plan.seeds))
    if not plan.threat.span and any(battery.faced.levels for battery in gathered.batteries):
        work.add("a random policy", random_level(plan), "random_return")
    if plan.threat.eps:
        work.add("self-audit", _play_huge_eps(plan), "huge_eps")
    if plan.workspace.settings.bounds:
        work.add("certificates", certification.certify_actions(plan, plan.threat.eps), "actions")
        if isinstance(plan.agent.policy, DiscretePolicy):
            work.add("certified return", certification.certify_returns(plan), "returns")
    return work


def _expected_seconds(gathered: Gathered) -> float:
    plan = gathered.plan
    seconds = plan.subject.speed.playing(len(plan.seeds), attacked=False)
    for battery in gathered.batteries:
        episodes = len(plan.seeds) * len(battery.faced.levels)
        seconds += sum(expected_seconds(plan, adversary, episodes) for adversary in battery.playable)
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
    chains = [certification.certify_actions(plan, [*zero, *plan.threat.eps]) for plan in plans]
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
