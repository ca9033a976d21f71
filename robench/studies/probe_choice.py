"""From the names of attacks and faults to the probes that play them on some agents."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from robench import zoo
from robench.attacks import ATTACKS
from robench.errors import unknown
from robench.runner import Plan, Workspace
from robench.runner.execution.workers import Resources
from robench.specs.faced import COMBINED
from robench.specs.faults import FAULT_SUITE, FaultSuite
from robench.specs.suite import DEFAULT_SUITE, Suite
from robench.storage.records import SEARCH
from robench.studies import request
from robench.studies.probe import Probe
from robench.studies.request import AttackLike, RunOptions
from robench.threats.faults import FAULTS

STARTS = ("action", "sarsa")  # the attacks from which the search starts, where it is asked for alone


class Probing:
    """Names that `suite` lacks come from the built-in suite of the other kind, on the scales that `suite` gives."""

    def __init__(self, suite: Suite, options: RunOptions, folder: Path, resources: Resources) -> None:
        self._own = suite
        self._options = options
        self._folder = folder
        self._resources = resources
        options.settings(suite)  # bad options are refused before any agent is opened

    def _workspace(self, suite: Suite) -> Workspace:
        return Workspace(self._options.settings(suite), self._folder, self._resources).with_budget(includes=None)

    def _suite(self, faults: bool) -> Suite:
        if faults == isinstance(self._own, FaultSuite):
            return self._own
        other = request.open_suite(FAULT_SUITE if faults else DEFAULT_SUITE)
        if self._own == request.open_suite(DEFAULT_SUITE if faults else FAULT_SUITE):  # those two share their scales
            return other
        shared = ("name", "tasks", "default_eps", "sensors", "motors")
        return other.model_copy(update={key: getattr(self._own, key) for key in shared})

    def _is_fault(self, attack: AttackLike) -> bool:
        if isinstance(self._own, FaultSuite) and attack in self._own.names:
            return True
        if isinstance(attack, str) and ":" not in attack and attack not in (*FAULTS, *ATTACKS, COMBINED):
            own = self._own.names if isinstance(self._own, FaultSuite) else []
            raise unknown("attack or fault", attack, {*own, *FAULTS, *ATTACKS, COMBINED})
        return request.is_fault(attack)

    def probes(self, agents: Sequence[zoo.Agent], asked: Sequence[AttackLike]) -> list[Probe]:
        """Agent after agent. Without names, one for each of the suite's faults or attacks."""
        asked = list(dict.fromkeys(asked))
        faults = [each for each in asked if self._is_fault(each)]
        attacks = [each for each in asked if each not in faults]
        found: list[list[Probe]] = [[] for _ in agents]
        if faults or (not asked and isinstance(self._own, FaultSuite)):
            for own, plan in zip(found, self._plans(agents, True, faults), strict=True):
                own += [Probe(plan, name) for name in plan.threat.faults]
        if attacks or not (asked or isinstance(self._own, FaultSuite)):
            kinds = {request.name_of(each): request.attack_of(each) for each in attacks if each != COMBINED}
            for own, plan in zip(found, self._plans(agents, False, ()), strict=True):
                plan = replace(plan, attacks={**plan.attacks, **kinds})
                own += [attack_probe(plan, name) for name in map(request.name_of, attacks or list(plan.attacks))]
        order = list(map(request.name_of, asked))
        return [
            each for own in found for each in sorted(own, key=lambda probe: order.index(probe.name) if order else 0)
        ]

    def _plans(self, agents: Sequence[zoo.Agent], faults: bool, asked: Sequence[AttackLike]) -> list[Plan]:
        suite = self._suite(faults)
        return request.plans_of(agents, suite, self._workspace(suite), (), asked)


def attack_probe(plan: Plan, name: str) -> Probe:
    """Make the probe of one attack, or with COMBINED of all of the plan's."""
    names = list(plan.attacks) if name == COMBINED else [*STARTS, SEARCH] if name == SEARCH else [name]
    attacks = {own: plan.attacks.get(own) or request.attack_of(own) for own in names}
    return Probe(replace(plan, attacks=attacks), name)
