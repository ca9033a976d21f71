"""Measuring agents: from a protocol, through keyed jobs, to records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from robench import files, weights
from robench.attacks import Attack
from robench.attacks.base import hides_gradients
from robench.errors import InputError
from robench.progress import warn
from robench.records import BORROWED, CLEAN, CertificateRow, EpisodeRow, Run
from robench.runner import replay
from robench.runner.jobs import Chain, T
from robench.runner.plan import JOBS, Plan, versions
from robench.runner.schedule import complete
from robench.runner.workers import Workers
from robench.specs.manifest import Entry, Exposure, Manifest, Protocol
from robench.zoo import Agent


@dataclass(frozen=True)
class Subject:
    """An agent to measure. `borrowed` holds attacks as they were prepared for the agent of the run in `lender`."""

    agent: Agent
    exposure: Exposure
    attacks: Mapping[str, type[Attack]]
    borrowed: Mapping[str, weights.Tensors] = field(default_factory=dict)
    lender: Path | None = None


class _Attacked(NamedTuple):
    rows: list[EpisodeRow]
    files: tuple[str, ...]


def check_measurable(agent: Agent, protocol: Protocol) -> None:
    """Refuse, or warn of, what would go wrong later."""
    if protocol.action_mode == "stochastic" and not agent.policy.stochastic:
        raise InputError(f"{agent.origin}: has no action distribution that robench can sample; leave out --stochastic")
    if hides_gradients(agent):
        warn(f"{agent.origin}: no gradient reaches its inputs, so the attacks are weak and its figures flatter it")


def _attack(plan: Plan, name: str, subject: Subject) -> Chain[_Attacked]:
    kind = subject.attacks[name]
    prepared, names = yield from plan.prepare(kind)
    rows = yield from plan.cells(name, kind, prepared)
    lent = subject.borrowed.get(name)
    if lent and weights.fingerprint(lent) != weights.fingerprint(prepared):
        rows += yield from plan.cells(f"{name}{BORROWED}baseline", kind, lent)
    return _Attacked(rows, names)


def _complete(chains: Sequence[Chain[T]], plans: Sequence[Plan], jobs: int | None) -> list[T]:
    files.write(plans[0].out / JOBS / ".gitignore", "*\n")
    return complete(chains, Workers(jobs, (plan.agent.card.task.env for plan in plans)), "measuring")


def measure(subjects: Sequence[Subject], protocol: Protocol, out: Path, jobs: int | None) -> Run:
    """Play and certify every subject, going on from whatever `out` holds of this work already."""
    plans = [Plan(s.agent, s.exposure, protocol, out, [s.lender] if s.lender else []) for s in subjects]
    obstacles = [
        {name: why for name, kind in subject.attacks.items() if (why := kind.obstacle(plan.target))}
        for subject, plan in zip(subjects, plans, strict=True)
    ]
    chains: dict[tuple[int, str | None], Chain[Any]] = {}
    for index, (subject, plan) in enumerate(zip(subjects, plans, strict=True)):
        if subject.exposure.eps:
            playable = [name for name in subject.attacks if name not in obstacles[index]]
            chains |= {(index, name): _attack(plan, name, subject) for name in playable}
        chains[index, CLEAN] = plan.cells(CLEAN, None, {})
        chains[index, None] = plan.certify(subject.exposure.eps)
    done = dict(zip(chains, _complete(list(chains.values()), plans, jobs), strict=True))

    entries, episodes, certificates = [], [], []
    for index, subject in enumerate(subjects):
        attacked = {name: done[index, name] for name in subject.attacks if (index, name) in done}
        episodes += done[index, CLEAN] + [row for result in attacked.values() for row in result.rows]
        certificates += done[index, None]
        entries.append(_entry(subject, attacked, obstacles[index], plans[index]))
    return Run(Manifest(protocol=protocol, agents=tuple(entries), versions=versions()), episodes, certificates, out)


def _entry(subject: Subject, attacked: Mapping[str, _Attacked], obstacles: dict[str, str], plan: Plan) -> Entry:
    agent, card = subject.agent, subject.agent.card
    played = [row.attack for result in attacked.values() for row in result.rows]
    released = [name for name, result in attacked.items() if any(f.startswith("released-") for f in result.files)]
    return Entry(
        **subject.exposure.model_dump(include=set(Exposure.model_fields) - {"attacks"}),
        attacks=tuple(dict.fromkeys([*subject.attacks, *played])),
        agent=card.name,
        method=card.method,
        task=card.task,
        train_seed=card.training.seed if card.training else None,
        weights_sha256=weights.fingerprint(agent.policy.state_dict()),
        structure=agent.structure,
        task_sample=plan.task_sample,
        hides_gradients=hides_gradients(agent),
        stored=replay.store(agent, plan.out),
        prepared={name: result.files for name, result in attacked.items() if result.files},
        not_applicable=obstacles,
        notes=dict.fromkeys(released, "with the agent's released critic"),
    )


def play_borrowed(subject: Subject, protocol: Protocol, out: Path, jobs: int | None) -> list[EpisodeRow]:
    """Only the episodes under the subject's borrowed attacks, named as in sarsa@new."""
    plan = Plan(subject.agent, subject.exposure, protocol, out)
    chains = [
        plan.cells(f"{name}{BORROWED}new", subject.attacks[name], lent) for name, lent in subject.borrowed.items()
    ]
    return [row for rows in _complete(chains, [plan], jobs) for row in rows]


def certify(subjects: Sequence[Subject], protocol: Protocol, out: Path, with_zero: bool) -> list[CertificateRow]:
    """Only the certificates, at eps 0 too if `with_zero`."""
    plans = [Plan(subject.agent, subject.exposure, protocol, out) for subject in subjects]
    chains = [plan.certify([0.0] * with_zero + list(plan.exposure.eps)) for plan in plans]
    return [row for rows in _complete(chains, plans, jobs=1) for row in rows]


def prepare(subjects: Sequence[Subject], protocol: Protocol, out: Path, jobs: int | None) -> list[set[str]]:
    """Only the preparations. Returns, for each subject, the names of their files in the replay folder."""
    plans = [Plan(subject.agent, subject.exposure, protocol, out) for subject in subjects]
    pairs = [
        (i, kind) for i, s in enumerate(subjects) for kind in s.attacks.values() if not kind.obstacle(plans[i].target)
    ]
    done = _complete([plans[index].prepare(kind) for index, kind in pairs], plans, jobs)
    names: list[set[str]] = [set() for _ in subjects]
    for (index, _), (_, found) in zip(pairs, done, strict=True):
        names[index].update(found)
    return names
