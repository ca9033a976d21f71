"""Passing a new agent although the baseline's cannot be played, as when the code of a torch module has changed.

The new agent then plays further seeds alone, against the baseline's best episode under each attack. That bar is too
high, so to clear it is a pass, and to miss it shows nothing.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from robench.gate.more_seeds import Play, Played, Request, Rule, settle
from robench.gate.pairs import Pair, Side
from robench.gate.rules import Outcome
from robench.gate.verdict import Stop, Tolerances
from robench.storage.records import EpisodeRow

FEWEST_EPISODES = 5  # the best of fewer is too often a poor one


def held_against_the_best(pair: Pair, play_new: Play, rule: Rule, limits: Tolerances) -> Pair | None:
    """Give the pair in which the baseline has its best episodes on every seed, if all its cells hold."""
    best = _best_episodes(pair.old)

    def on_seeds(seeds: Iterable[int]) -> list[EpisodeRow]:
        return [row._replace(seed=seed) for seed in seeds for row in best]

    def play(requests: Sequence[Request]) -> Played:
        seeds = {seed for request in requests for seed in request.seeds}
        return Played(on_seeds(seeds), play_new(requests).new)

    first_seeds = pair.old.run.manifest.protocol.seeds
    raised = replace(pair, old=replace(pair.old, run=replace(pair.old.run, episodes=on_seeds(first_seeds))))
    # Only on the first seeds were both searched alike, so the observed drop there must be within the tolerance.
    observed = [rule(replace(cell, same_agent=True), False).outcome for cell in raised.cells]
    if len(first_seeds) < FEWEST_EPISODES or any(outcome is not Outcome.HELD for outcome in observed):
        return None
    settled = settle(raised, play, rule, limits)
    return settled.pair if settled.stop is Stop.DECIDED else None


def _best_episodes(side: Side) -> list[EpisodeRow]:
    """For each attack and level, an episode with the highest return, which has failed only if all did."""
    best = []
    for key in dict.fromkeys((row.attack, row.eps) for row in side.episodes):
        rows = side.run.rows(side.record, *key)
        highest = max(row.total_reward for row in rows)
        unfailed = min(rows, key=lambda row: (bool(side.run.failed(row)), -row.total_reward))
        best.append(unfailed._replace(total_reward=highest))
    return best
