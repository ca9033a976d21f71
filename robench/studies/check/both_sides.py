"""Playing a baseline's agent and its successor again, wherever the gate asks for more episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from robench import runner
from robench.attacks import Search
from robench.gate.more_seeds import Played, Request
from robench.gate.pairs import FROM_NEW
from robench.nn import weights
from robench.runner import Plan
from robench.storage import csvfile, files
from robench.storage.records import COMBINED, EPISODE_COLUMNS, INCLUDED, EpisodeRow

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
        rows = _lowest(runner.play_episodes([_as_requested(self.plan, request) for request in requests]))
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
        (rows,) = runner.play_episodes([self.old])
        self.log.on_first_seeds += rows
        return rows

    def cross(self, thorough: bool) -> Sequence[EpisodeRow]:
        rows = _under_the_new_attacks(self.old, replace(self.new, borrowed=self.old.prepared), searching=thorough)
        self.log.on_first_seeds += rows
        return rows

    def play(self, requests: Sequence[Request]) -> Played:
        olds = [_as_requested(self.old, request) for request in requests]
        news = [replace(_as_requested(self.new, request), borrowed=self.old.prepared) for request in requests]
        attacked = [(old, new) for old, new in zip(olds, news, strict=True) if new.playable]
        # The new agent's search explores by itself, and is also led into the old agent's worst episodes.
        news = [replace(new, borrowed={}) for new in news]
        news += [replace(new, rival=_as_rival(old, new)) for old, new in attacked]
        rows = runner.play_episodes([*olds, *news])
        crossed = [_under_the_new_attacks(old, new, searching=True) for old, new in attacked]
        played = Played(_lowest([*rows[: len(olds)], *crossed]), _lowest(rows[len(olds) :]))
        self.log.add(played)
        return played


def _as_requested(plan: Plan, request: Request) -> Plan:
    """Move a plan to further seeds. Each is searched alone, since seeds that share a search are not independent."""
    eps = request.levels if request.threat == COMBINED else ()
    faults = {name: fault.at(request.levels) for name, fault in plan.threat.faults.items() if name == request.threat}
    moved = plan.moved(eps, request.seeds)
    workspace = replace(moved.workspace, searched_together=1)
    return replace(moved, threat=moved.threat.model_copy(update={"faults": faults}), workspace=workspace)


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
    names = {
        name
        for name, tensors in new.prepared.items()
        if name in old.playable and weights.fingerprint(tensors) != weights.fingerprint(old.prepared.get(name, {}))
    }
    if searching and (names or old.identity != new.identity):
        names |= {name for name in old.playable if issubclass(old.all_attacks[name], Search)}
    if not names:
        return []
    plan = replace(old, prepared=new.prepared, rival=_as_rival(new, old))
    if not searching or (plan.rival and plan.deterministic):  # a search that explores starts from all other attacks
        needed = {name.removeprefix(INCLUDED) for name in names}
        plan = replace(plan, attacks={name: kind for name, kind in plan.attacks.items() if name in needed})
    (played,) = runner.play_episodes([plan])
    return [row._replace(attack=row.attack + FROM_NEW) for row in played if row.attack in names]
