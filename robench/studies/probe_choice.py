"""From the names of attacks and faults to the probes that play them on some agents."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from robench import zoo
from robench.api import setup
from robench.api.setup import AttackLike
from robench.attacks import ATTACKS
from robench.errors import unknown
from robench.runner import Plan, Workspace
from robench.runner.execution.workers import Resources
from robench.runner.probes import AttackProbe, FaultProbe, Probe
from robench.specs.faults import FAULT_SUITE, FaultSuite
from robench.specs.manifest import RunSettings
from robench.specs.suite import DEFAULT_SUITE, Suite
from robench.storage.records import COMBINED, SEARCH
from robench.threats.faults import FAULTS

STARTS = ("action", "sarsa")  # the attacks from which the search starts, where it is asked for alone


class Probing:
    """Names that `suite` lacks come from the built-in suite of the other kind, on the scales that `suite` gives."""

    def __init__(
        self, suite: Suite, folder: Path, resources: Resources, settings: Callable[[Suite], RunSettings]
    ) -> None:
        self._own = suite
        self._folder = folder
        self._resources = resources
        self._settings = settings
        settings(suite)  # bad options are refused before any agent is opened

    def _workspace(self, suite: Suite) -> Workspace:
        settings = self._settings(suite)
        alone = settings.attack_budget.model_copy(update={"includes": None})
        return Workspace(settings.model_copy(update={"budget": alone}), self._folder, self._resources)

    def _suite(self, faults: bool) -> Suite:
        if faults == isinstance(self._own, FaultSuite):
            return self._own
        other = setup.open_suite(FAULT_SUITE if faults else DEFAULT_SUITE)
        if self._own == setup.open_suite(DEFAULT_SUITE if faults else FAULT_SUITE):  # those two share their scales
            return other
        shared = ("name", "tasks", "default_eps", "sensors", "motors")
        return other.model_copy(update={key: getattr(self._own, key) for key in shared})

    def _is_fault(self, attack: AttackLike) -> bool:
        if isinstance(self._own, FaultSuite) and attack in self._own.names:
            return True
        if isinstance(attack, str) and ":" not in attack and attack not in (*FAULTS, *ATTACKS, COMBINED):
            own = self._own.names if isinstance(self._own, FaultSuite) else []
            raise unknown("attack or fault", attack, {*own, *FAULTS, *ATTACKS, COMBINED})
        return setup.is_fault(attack)

    def probes(self, agents: Sequence[zoo.Agent], asked: Sequence[AttackLike]) -> list[Probe]:
        """Agent after agent. Without names, one for each of the suite's faults or attacks."""
        asked = list(dict.fromkeys(asked))
        faults = [each for each in asked if self._is_fault(each)]
        attacks = [each for each in asked if each not in faults]
        found: list[list[Probe]] = [[] for _ in agents]
        if faults or (not asked and isinstance(self._own, FaultSuite)):
            for own, plan in zip(found, self._plans(agents, True, faults), strict=True):
                own += [FaultProbe(plan, name) for name in plan.threat.faults]
        if attacks or not (asked or isinstance(self._own, FaultSuite)):
            kinds = {setup.name_of(each): setup.attack_of(each) for each in attacks if each != COMBINED}
            for own, plan in zip(found, self._plans(agents, False, ()), strict=True):
                plan = replace(plan, attacks={**plan.attacks, **kinds})
                own += [attack_probe(plan, name) for name in map(setup.name_of, attacks or list(plan.attacks))]
        order = list(map(setup.name_of, asked))
        return [
            each for own in found for each in sorted(own, key=lambda probe: order.index(probe.name) if order else 0)
        ]

    def _plans(self, agents: Sequence[zoo.Agent], faults: bool, asked: Sequence[AttackLike]) -> list[Plan]:
        suite = self._suite(faults)
        return setup.plans_of(agents, suite, self._workspace(suite), (), asked)


def attack_probe(plan: Plan, name: str) -> AttackProbe:
    """COMBINED stands for all of the plan's attacks."""
    names = list(plan.attacks) if name == COMBINED else [*STARTS, SEARCH] if name == SEARCH else [name]
    return AttackProbe(
        replace(plan, attacks={own: plan.attacks.get(own) or setup.attack_of(own) for own in names}), name
    )
