"""The jobs that certify an agent's actions."""

from collections.abc import Sequence
from typing import NamedTuple

from robench.attacks import Target
from robench.certificates import actions, states
from robench.nn import compute
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.runner import devices
from robench.runner.episodes import reading
from robench.runner.evaluation import play_clean
from robench.runner.execution.jobs import Chain
from robench.runner.plan import Plan
from robench.storage.records import CertificateRow, ReturnRow
from robench.storage.tracks import Track
from robench.threats import Threat

CERTIFIED_EPISODES = 10  # that states are drawn from, and that one job searches
SAMPLED = "no certificate: a sampled action can be any"
WITHOUT_NOISE = "of the action before its noise, whose size an attack can also change"
DRAWN = "no certificate: the policy draws at random, and bounds hold only for a fixed network"


class ActionCertificates(NamedTuple):
    rows: list[CertificateRow]
    constant: bool  # whether the agent acts alike in all the states
    falsified: bool  # whether a search got past a bound


class ReturnCertificates(NamedTuple):
    rows: list[ReturnRow]
    falsified: bool  # whether an episode ended below its bound
    hidden_state: str = ""  # the note for a task with state that its snapshots miss


def certify_actions(plan: Plan, grid: Sequence[float]) -> Chain[ActionCertificates]:
    settings = plan.workspace.settings
    seeds = settings.seeds[:CERTIFIED_EPISODES]
    arguments = list(seeds), grid, settings.bounds
    key = arguments, plan.target.budget.certified_states
    job = plan.job("certificates", ActionCertificates, _bound_actions, arguments, key)
    if states.are_in_tracks(plan.target.policy):  # a run plays the clean episodes anyway
        (clean,) = yield from play_clean(plan, seeds)
        job = reading(job, clean.episodes, lambda: [[episode.track() for episode in clean.episodes]])
    (found,) = yield [job]
    env, agent = plan.subject.names
    rows = [row._replace(env=env, agent=agent) for row in found.rows]
    return ActionCertificates(rows, found.constant, found.falsified)


def placed(target: Target, device: str) -> tuple[Policy, Threat]:
    """The policy and the threat on `device`, or on the CPU if bounds cannot be computed there."""
    if devices.is_cpu(device) or target.policy.initial_state(1) is not None:
        return target.policy, target.threat
    found = compute.with_float64(compute.find_device(device))
    return compute.copy_to(target.policy, found), target.threat.to(str(found))


def _bound_actions(
    target: Target,
    device: str,
    seeds: Sequence[int],
    grid: Sequence[float],
    methods: Sequence[str],
    clean: Sequence[Track] = (),
) -> ActionCertificates:
    agent = devices.ready(target, device)[0].agent
    most = target.budget.certified_states
    if clean:
        visited = states.of_tracks(target.policy, clean, most)
    else:
        visited = states.visited(agent, seeds, most, target.stochastic)
    if target.policy.draws is not None:
        count = len(visited.masks)
        rows = [CertificateRow("", "", eps, method, count, note=DRAWN) for eps in grid for method in methods]
        return ActionCertificates(rows, states.acts_alike(target.policy, visited), False)
    report = actions.certify(*placed(target, device), visited, grid, methods)
    rows = [CertificateRow("", "", **row) for row in report.rows]
    if target.stochastic and isinstance(target.policy, DiscretePolicy):
        rows = [row._replace(certified_rate=None, note=SAMPLED) for row in rows]
    if target.stochastic and isinstance(target.policy, ContinuousPolicy) and target.policy.state_noise:
        rows = [row._replace(note=row.note or WITHOUT_NOISE) for row in rows]
    return ActionCertificates(rows, states.acts_alike(target.policy, visited), report.falsified)
