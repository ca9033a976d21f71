"""Playing a baseline's agent and its successor again, wherever the gate asks for more episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean

from robench.gate.more_seeds import Played, Request
from robench.gate.verdict import DEFAULT_FOLDER
from robench.nn import weights
from robench.reporting.folder import claim, publish
from robench.runner import Adversary, Plan
from robench.runner.line_up import batteries_of
from robench.specs.faced import BASELINE, NEW, RowName
from robench.storage import csvfile, earlier, files
from robench.storage.records import CLEAN, EPISODE_COLUMNS, EpisodeRow, Run
from robench.studies.benchmark import measure, play_episodes
from robench.studies.request import raise_failures

# What a check plays beside the new run: the baseline's agents on the baseline's seeds, and both sides on further ones.
BASELINE_EPISODES, MORE_EPISODES = "baseline_episodes.csv", "more_episodes.csv"
COLUMNS = {BASELINE_EPISODES: EPISODE_COLUMNS, MORE_EPISODES: ("side", *EPISODE_COLUMNS)}
SIGNATURE = ",".join(EPISODE_COLUMNS[:8])  # every release has written these columns
FOLLOWED = 0.5  # the share of a search's harm that following it must do, to be worth its steps
NO_HARM = 0.03  # of the clean return


@dataclass
class Log:
    """The episodes that a check plays beside the new run, for the two files that keep them."""

    folder: Path
    on_first_seeds: list[EpisodeRow] = field(default_factory=list)
    on_more_seeds: dict[tuple[object, ...], tuple[object, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in COLUMNS:
            files.require_ours(self.folder / name, SIGNATURE)

    def add(self, side: str, rows: Iterable[EpisodeRow]) -> None:
        """Note episodes as the gate counts them: a seed's first clean one, and its latest under an attack."""
        for row in rows:
            key = side, row.env, row.agent, row.attack, row.eps, row.seed
            if row.attack != CLEAN or key not in self.on_more_seeds:
                self.on_more_seeds[key] = (side, *row)

    def write(self) -> None:
        """Replace the files of an earlier check."""
        for name, rows in ((BASELINE_EPISODES, self.on_first_seeds), (MORE_EPISODES, [*self.on_more_seeds.values()])):
            (self.folder / name).unlink(missing_ok=True)
            if rows:
                csvfile.write(self.folder / name, COLUMNS[name], rows)


def measure_new(plans: Sequence[Plan]) -> tuple[Run, Log]:
    """Measure the new agents into the check's folder, and begin its log. The default folder's last run is kept."""
    folder = plans[0].workspace.folder
    claim(folder)
    log = Log(folder)
    run, errors = measure(plans)
    if folder == Path(DEFAULT_FOLDER):
        earlier.keep_run(folder, [run])
    raise_failures(errors, publish(run))
    log.write()
    return run, log


def play_alone(plan: Plan, log: Log, requests: Sequence[Request]) -> Played:
    """Play only the new agent, which then stands on both sides."""
    rows = _lowest(play_episodes([_as_requested(plan, request) for request in requests]))
    log.add("new", rows)
    return Played(rows, rows)


@dataclass(frozen=True)
class BothSides:
    """Plays both agents. Each plan holds its own agent's `prepared` attacks, so nothing is prepared anew."""

    old: Plan
    new: Plan
    log: Log

    def replay(self) -> Sequence[EpisodeRow]:
        """Play the baseline's own episodes again, with today's software."""
        (rows,) = play_episodes([self.old])
        self.log.on_first_seeds += rows
        return rows

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        rows = self._crossed(thorough)
        self.log.on_first_seeds += rows
        return rows

    def _crossed(self, thorough: bool) -> list[EpisodeRow]:
        return _under_the_others_attacks(self.old, replace(self.new, borrowed=self.old.prepared), NEW, thorough)

    @cached_property
    def _following_pays(self) -> bool:
        """Whether, on the first seeds, the old agent could be led into what the search found against the new one."""
        followed = _searched(self.old, self._crossed(thorough=True))
        if not followed:
            return True
        (rows,) = play_episodes([self.new])
        clean = fmean(row.total_reward for row in rows if row.attack == CLEAN)
        found = fmean(row.total_reward for row in _searched(self.new, rows))
        missed = fmean(row.total_reward for row in followed) - found
        return missed <= max((1 - FOLLOWED) * (clean - found), NO_HARM * abs(clean))

    def play(self, requests: Sequence[Request]) -> Played:
        olds = []
        news = []
        crossings = []
        for request in requests:
            old = _as_requested(self.old, request)
            new = _as_requested(self.new, request)
            news.append(new)
            if _competing(new):
                crossings.append((old, new))
            if _competing(new) and self._following_pays:  # the new agent is also led into the old one's worst episodes
                if not request.thorough:
                    old = replace(old, rival=_as_rival(new, old))
                news.append(replace(new, borrowed=self.old.prepared, rival=_as_rival(old, new)))
            olds.append(old)
        rows = play_episodes([*olds, *news])
        old_rows = _lowest(rows[: len(olds)])
        new_rows = _lowest(rows[len(olds) :])
        for old, new in crossings:
            old_rows += _under_the_others_attacks(old, new, NEW, searching=self._following_pays)
            if not self._following_pays:  # each side's own search stands for the one that would have followed
                old_rows += _lent(_searched(old, old_rows), NEW)
                if borrowed := _under_the_others_attacks(new, old, BASELINE, searching=False):
                    new_rows += [*borrowed, *_lent(_searched(new, new_rows), BASELINE)]
        self.log.add("baseline", old_rows)
        self.log.add("new", new_rows)
        return Played(old_rows, new_rows)


def _searched(plan: Plan, rows: Iterable[EpisodeRow]) -> list[EpisodeRow]:
    """Select the episodes of the plan's searches, whomever they were prepared for."""
    searches = {adversary.row for adversary in _competing(plan) if adversary.searches}
    return [row for row in rows if RowName.parse(row.attack).lent_by(None) in searches]


def _lent(rows: Iterable[EpisodeRow], lender: str) -> list[EpisodeRow]:
    return [row._replace(attack=RowName.parse(row.attack).lent_by(lender).text) for row in rows]


def _as_requested(plan: Plan, request: Request) -> Plan:
    """Move a plan to further seeds. Each is searched alone, since seeds that share a search are not independent."""
    moved = plan.moved(request.threat, request.levels, request.seeds)
    return replace(moved, workspace=replace(moved.workspace, searched_together=1))


def _competing(plan: Plan) -> list[Adversary]:
    """List the adversaries that a worst case is taken over. Only those can be joined by another agent's."""
    return [adversary for battery in batteries_of(plan) if battery.faced.combined for adversary in battery.playable]


def _lowest(plays: Iterable[Sequence[EpisodeRow]]) -> list[EpisodeRow]:
    """Join the episodes of one agent. Of those with the same attack, eps and seed, the lowest counts."""
    lowest: dict[tuple[str, float, int], EpisodeRow] = {}
    for rows in plays:
        for row in rows:
            key = row.attack, row.eps, row.seed
            if key not in lowest or row.total_reward < lowest[key].total_reward:
                lowest[key] = row
    return list(lowest.values())


def _as_rival(plan: Plan, other: Plan) -> Plan | None:
    """`plan`, if the other agent can be led into its episodes. Random ones cannot be followed."""
    return plan if plan.agent.card.task == other.agent.card.task and other.deterministic else None


def _under_the_others_attacks(own: Plan, other: Plan, lender: str, searching: bool) -> list[EpisodeRow]:
    """Play an agent under what was prepared for the other. If `searching`, lead it into the other's episodes too."""
    adversaries = _competing(own)
    rows = set()
    for adversary in adversaries:
        theirs = other.prepared.get(adversary.row.text)
        if theirs is not None and weights.fingerprint(theirs) != weights.fingerprint(adversary.tensors):
            rows.add(adversary.row)
    rival = _as_rival(other, own)
    if searching and (rows or (rival and own.subject.identity != other.subject.identity)):
        rows |= {adversary.row for adversary in adversaries if adversary.searches}
    if not rows:
        return []
    plan = replace(own, prepared=other.prepared, rival=rival)
    if rival or not searching:  # a search that explores starts from all other attacks
        needed = {row.attack for row in rows}
        plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if name in needed})
    (played,) = play_episodes([plan])
    return _lent((episode for episode in played if RowName.parse(episode.attack) in rows), lender)
