"""Playing a baseline's agent and its successor again, wherever the gate asks for more episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from robench.gate.more_seeds import Played, Request
from robench.nn import weights
from robench.runner import Adversary, Plan
from robench.runner.line_up import batteries_of
from robench.specs.faced import NEW
from robench.storage import csvfile, files
from robench.storage.records import EPISODE_COLUMNS, EpisodeRow
from robench.studies.benchmark import play_episodes

# What a check plays beside the new run: the baseline's agents on the baseline's seeds, and both sides on further ones.
BASELINE_EPISODES, MORE_EPISODES = "baseline_episodes.csv", "more_episodes.csv"
COLUMNS = {BASELINE_EPISODES: EPISODE_COLUMNS, MORE_EPISODES: ("side", *EPISODE_COLUMNS)}
SIGNATURE = ",".join(EPISODE_COLUMNS[:8])  # every release has written these columns


@dataclass
class Log:
    """The episodes that a check plays beside the new run, for the two files that keep them."""

    folder: Path
    on_first_seeds: list[EpisodeRow] = field(default_factory=list)
    on_more_seeds: list[tuple[object, ...]] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in COLUMNS:
            files.require_ours(self.folder / name, SIGNATURE)

    def add(self, played: Played) -> None:
        self.on_more_seeds += [("baseline", *row) for row in played.old]
        self.on_more_seeds += [("new", *row) for row in played.new]

    def write(self) -> None:
        """Replace the files of an earlier check. An episode that was played in two rounds is written once."""
        for name, rows in ((BASELINE_EPISODES, self.on_first_seeds), (MORE_EPISODES, self.on_more_seeds)):
            (self.folder / name).unlink(missing_ok=True)
            if rows:
                csvfile.write(self.folder / name, COLUMNS[name], list(dict.fromkeys(rows)))


@dataclass(frozen=True)
class OneSide:
    """Plays the new agent alone, for its floors."""

    plan: Plan
    log: Log

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        return []

    def play(self, requests: Sequence[Request]) -> Played:
        rows = _lowest(play_episodes([_as_requested(self.plan, request) for request in requests]))
        self.log.add(Played([], rows))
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
        rows = _under_the_new_attacks(self.old, replace(self.new, borrowed=self.old.prepared), searching=thorough)
        self.log.on_first_seeds += rows
        return rows

    def play(self, requests: Sequence[Request]) -> Played:
        olds = [_as_requested(self.old, request) for request in requests]
        news = [replace(_as_requested(self.new, request), borrowed=self.old.prepared) for request in requests]
        attacked = [(old, new) for old, new in zip(olds, news, strict=True) if _competing(new)]
        # The new agent's search explores by itself, and is also led into the old agent's worst episodes.
        news = [replace(new, borrowed={}) for new in news]
        news += [replace(new, rival=_as_rival(old, new)) for old, new in attacked]
        rows = play_episodes([*olds, *news])
        crossed = [_under_the_new_attacks(old, new, searching=True) for old, new in attacked]
        played = Played(_lowest([*rows[: len(olds)], *crossed]), _lowest(rows[len(olds) :]))
        self.log.add(played)
        return played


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
    """`plan`, if the other agent can be led into its episodes."""
    return plan if plan.agent.card.task == other.agent.card.task else None


def _under_the_new_attacks(old: Plan, new: Plan, searching: bool) -> list[EpisodeRow]:
    """Play the old agent under what was prepared for the new one, and lead it into the new one's worst episodes."""
    adversaries = _competing(old)
    rows = set()
    for adversary in adversaries:
        theirs = new.prepared.get(adversary.row.text)
        if theirs is not None and weights.fingerprint(theirs) != weights.fingerprint(adversary.tensors):
            rows.add(adversary.row)
    if searching and (rows or old.subject.identity != new.subject.identity):
        rows |= {adversary.row for adversary in adversaries if adversary.searches}
    if not rows:
        return []
    plan = replace(old, prepared=new.prepared, rival=_as_rival(new, old))
    if not searching or (plan.rival and plan.deterministic):  # a search that explores starts from all other attacks
        needed = {row.attack for row in rows}
        plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if name in needed})
    (played,) = play_episodes([plan])
    renamed = {row.text: row.lent_by(NEW).text for row in rows}
    return [episode._replace(attack=renamed[episode.attack]) for episode in played if episode.attack in renamed]
