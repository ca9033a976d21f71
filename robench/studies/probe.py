"""One threat, played at any level and on any seeds. Tolerances and explanations are made of such plays."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from robench.nn import weights
from robench.reporting import levels
from robench.runner import Episodes, Plan, evaluate
from robench.runner.batteries import play_adversary
from robench.runner.episodes import StoredEpisode
from robench.runner.evaluation import play_clean
from robench.runner.execution.jobs import Chain, together
from robench.runner.line_up import batteries_of
from robench.runner.preparation import prepare
from robench.runner.provenance import versions
from robench.specs.faced import COMBINED
from robench.specs.faults import FaultSetting
from robench.storage import witnesses, worst_case
from robench.storage.records import EpisodeRow
from robench.storage.tolerances import Setup, Tolerance, Trial, conditions_of, scale_of
from robench.storage.witnesses import Witness


def clean_episodes(plan: Plan, seeds: range) -> Chain[list[EpisodeRow]]:
    return (yield from play_clean(plan, seeds)).rows(plan.subject)


class Probe:
    """Plays the row `name` of a plan: a fault, an attack, or with COMBINED the worst case over the plan's attacks.

    Attributes:
        battery: The row's threat and adversaries, at the plan's own levels. Attacks are prepared once, for those.
        about: Its usual levels, its unit, and whether it is searched.
    """

    def __init__(self, plan: Plan, name: str) -> None:
        threats = plan.threat.threats(plan.workspace.settings)
        faced = next(threat for threat in threats if threat.combined or threat.name == name)
        self.plan = plan.moved(faced.name, faced.levels, plan.seeds)
        self.name = name
        (self.battery,) = batteries_of(self.plan)
        self._known: dict[range, Episodes] = {}
        self.about = faced.about
        if faced.combined:
            obstacles = {adversary.row.text: adversary.obstacle for adversary in self.battery.adversaries}
            words = levels.of_attack(name, faced.unit)
            changes = {
                "levels": faced.levels,
                "searched": any(adversary.searches for adversary in self.battery.playable),
                "why_not_applicable": obstacles.get(name) or (None if self.battery.playable else "no attack applies"),
            }
            self.about = words.model_copy(update=changes)

    def play(self, level: float, seeds: range, enough: float = -math.inf) -> Chain[list[EpisodeRow]]:
        """Play each seed, using what was found at lower levels. A mean of `enough` from other attacks ends it early."""
        yield from self._prepare()
        plan = self.plan.moved(self.battery.faced.name, [level], seeds)
        (battery,) = batteries_of(plan)
        others = [adversary for adversary in battery.playable if not adversary.searches]
        chains = [play_adversary(plan, battery, adversary) for adversary in others]
        if seeds not in self._known:
            chains.insert(0, play_clean(plan, seeds))
        yield from self._learn(seeds, chains)
        for search in (adversary for adversary in battery.playable if adversary.searches):
            if others and fmean(each.outcome.total_reward for each in self._worst(level, seeds)) <= enough:
                break
            search = yield from prepare(plan, search)
            yield from self._learn(seeds, [evaluate(plan, battery.cells(search, seeds), self._known[seeds])])
        rows = [episode.row(plan.subject, self.name, level) for episode in self._result(level, seeds)]
        if self.name == COMBINED or self.about.searched:
            return [row._replace(success=each) for row, each in zip(rows, self._successes(level, seeds), strict=True)]
        return rows

    def witnesses(self, level: float, seeds: range) -> list[Witness]:
        """Give the episodes that `play` gave, unless they are too large to keep."""
        shape = self.plan.agent.policy.observation_shape
        tracks = {episode.seed: episode.track() for episode in self._result(level, seeds)}
        return [witnesses.of_track(track, shape, seed, level) for seed, track in tracks.items() if track.packed_shown]

    def with_parts(self, parts: Sequence[FaultSetting]) -> "Probe":
        """Make the probe of the same row, with these faults in place of its own."""
        faults = {self.name: self.about.model_copy(update={"parts": tuple(parts)})}
        return Probe(replace(self.plan, threat=self.plan.threat.model_copy(update={"faults": faults})), self.name)

    def tolerance(self, keep: float | None, trials: Sequence[Trial], why_not: str | None) -> Tolerance:
        """Make the record of these trials, with all that they depend on."""
        plan = self.plan
        task = plan.agent.card.task
        settings = plan.workspace.settings
        code = plan.code.get(task.env), plan.agent.sources
        scale_source, scale_key = scale_of(self.about, plan.threat)
        return Tolerance(
            env=plan.subject.names[0],
            agent=plan.subject.names[1],
            attack=self.name,
            keep=keep,
            trials=tuple(trials),
            fault=self.about,
            weights_sha256=weights.fingerprint(plan.agent.policy.state_dict()),
            conditions=conditions_of(task, plan.threat, settings, code),
            smoothing=plan.threat.smoothing,
            norm=settings.norm,
            why_not=why_not,
            scale_source=scale_source,
            scale_key=scale_key,
            setup=Setup.of(task.robot, settings, plan.agent.fingerprint(), versions())
            if task.robot and keep is None
            else None,
        )

    def _prepare(self) -> Chain[None]:
        attacks = [each for each in self.battery.playable if each.kind and not each.searches]
        lacking = [each for each in attacks if each.row.text not in self.plan.prepared]
        found = yield from together([prepare(self.plan, each) for each in lacking])
        if found:
            prepared = {adversary.row.text: adversary.tensors for adversary in found}
            self.plan = replace(self.plan, prepared={**self.plan.prepared, **prepared})

    def _learn(self, seeds: range, chains: Sequence[Chain[Episodes]]) -> Chain[None]:
        played = yield from together(chains)
        self._known[seeds] = sum(played, self._known.get(seeds, Episodes()))

    def _per_seed(self, seeds: range) -> bool:
        """Tell whether the adversary may choose for each seed."""
        known = self._known[seeds]
        return self.plan.deterministic and known.repeatable and not known.drew

    def _worst(self, level: float, seeds: range) -> list[StoredEpisode]:
        return self.battery.result(self._known[seeds], level, self._per_seed(seeds))

    def _successes(self, level: float, seeds: range) -> list[bool | None]:
        """Give the worst case of success. An attack can make an agent miss its goal at little cost in return."""
        cells = [played for played in self._known[seeds].under(self.battery.threat) if played.cell.level <= level]
        table = [[episode.outcome.success for episode in played.episodes] for played in cells]
        chosen = worst_case.lowest([list(map(bool, row)) for row in table], self._per_seed(seeds))
        return [table[cell][place] for place, cell in enumerate(chosen)]

    def _result(self, level: float, seeds: range) -> list[StoredEpisode]:
        """Give the row's episodes. A search stands for the worst case, since it may have been left out."""
        if self.name == COMBINED or self.about.searched:
            return self._worst(level, seeds)
        return list(self._known[seeds].of_cell(self.name, level).episodes)
