"""Measuring agents: from a protocol, through keyed jobs, to records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from robench import weights
from robench.attacks import Attack
from robench.attacks.base import COST
from robench.errors import InputError, RobenchError
from robench.policies import DiscretePolicy
from robench.progress import warn
from robench.records import BORROWED, CLEAN, CertificateRow, EpisodeRow, Run
from robench.reporting.audit import upheld_returns
from robench.runner import replay
from robench.runner.jobs import Chain, open_store
from robench.runner.plan import Plan
from robench.runner.provenance import versions
from robench.runner.schedule import attempt, complete
from robench.runner.workers import Resources, Workers
from robench.specs.manifest import Entry, Exposure, Manifest, Protocol
from robench.zoo import Agent

CERTIFICATES, CERTIFIED_RETURN, AUDIT = "certificates", "certified return", "self-audit"  # work that is no attack


@dataclass(frozen=True)
class Subject:
    """An agent to measure. `borrowed` holds attacks as they were prepared for the agent of the run in `lender`."""

    agent: Agent
    exposure: Exposure
    attacks: Mapping[str, type[Attack]]
    borrowed: Mapping[str, weights.Tensors] = field(default_factory=dict)
    lender: Path | None = None


class Measured(NamedTuple):
    """The run holds whatever finished."""

    run: Run
    errors: list[RobenchError]


class _Attacked(NamedTuple):
    rows: list[EpisodeRow]
    files: tuple[str, ...]
    costs: dict[str, int]


def check_measurable(agent: Agent, protocol: Protocol) -> None:
    if protocol.action_mode == "stochastic" and not agent.policy.stochastic:
        raise InputError(f"{agent.origin}: has no action distribution that robench can sample; leave out --stochastic")


def _attack(plan: Plan, name: str, subject: Subject) -> Chain[_Attacked]:
    kind = subject.attacks[name]
    prepared, names = yield from plan.prepare(kind)
    rows, simulated = yield from plan.cells(name, kind, prepared)
    costs = {key.removeprefix(COST): int(steps) for key, steps in sorted(prepared.items()) if key.startswith(COST)}
    lent = subject.borrowed.get(name)
    if lent and weights.fingerprint(lent) != weights.fingerprint(prepared):
        rows += (yield from plan.cells(f"{name}{BORROWED}baseline", kind, lent)).rows
    return _Attacked(rows, names, costs | ({f"{name} episodes": simulated} if simulated else {}))


def _plans(subjects: Sequence[Subject], protocol: Protocol, out: Path, resources: Resources) -> list[Plan]:
    open_store(out)
    return [
        Plan(s.agent, s.exposure, protocol, out, [s.lender] if s.lender else [], resources.device) for s in subjects
    ]


def _workers(plans: Sequence[Plan], resources: Resources) -> Workers:
    return Workers(resources, (plan.agent.card.task.env for plan in plans))


def _obstacles(subject: Subject, plan: Plan) -> dict[str, str]:
    return {name: why for name, kind in subject.attacks.items() if (why := kind.obstacle(plan.target))}


def measure(subjects: Sequence[Subject], protocol: Protocol, out: Path, resources: Resources) -> Measured:
    """Play and certify every subject, going on from whatever `out` holds of this work already."""
    plans = _plans(subjects, protocol, out, resources)
    obstacles = list(map(_obstacles, subjects, plans))
    chains: dict[tuple[int, str], Chain[Any]] = {}
    for index, (subject, plan) in enumerate(zip(subjects, plans, strict=True)):
        if subject.exposure.eps:
            playable = [name for name in subject.attacks if name not in obstacles[index]]
            if not playable:
                reasons = "; ".join(f"{name}: {why}" for name, why in obstacles[index].items())
                warn(f"{subject.agent.origin}: no attack applies, so it has no worst case ({reasons})")
            chains |= {(index, name): _attack(plan, name, subject) for name in playable}
            chains[index, AUDIT] = plan.huge_eps()
        chains[index, CLEAN] = plan.cells(CLEAN, None, {})
        chains[index, CERTIFICATES] = plan.certify(subject.exposure.eps)
        if isinstance(subject.agent.policy, DiscretePolicy):
            chains[index, CERTIFIED_RETURN] = plan.certify_returns()
    results = attempt(list(chains.values()), _workers(plans, resources), "measuring")

    done: list[dict[str, Any]] = [{} for _ in subjects]
    failed: list[dict[str, str]] = [{} for _ in subjects]
    for (index, name), result in zip(chains, results, strict=True):
        if isinstance(result, RobenchError):
            failed[index][name] = str(result)
        else:
            done[index][name] = result
    entries = tuple(map(_entry, subjects, plans, done, obstacles, failed))
    run = Run(
        Manifest(protocol=protocol, agents=entries, versions=versions()),
        [
            row
            for s, own in zip(subjects, done, strict=True)
            for n in (CLEAN, *s.attacks)
            if n in own
            for row in own[n].rows
        ],
        [row for own in done if CERTIFICATES in own for row in own[CERTIFICATES].rows],
        out,
        certified_returns=[row for own in done for row in own.get(CERTIFIED_RETURN, ())],
    )
    run = replace(run, certified_returns=upheld_returns(run))
    return Measured(run, [result for result in results if isinstance(result, RobenchError)])


def _entry(
    subject: Subject, plan: Plan, done: Mapping[str, Any], obstacles: dict[str, str], failed: dict[str, str]
) -> Entry:
    agent, card = subject.agent, subject.agent.card
    attacked: dict[str, _Attacked] = {name: done[name] for name in subject.attacks if name in done}
    played = [row.attack for result in attacked.values() for row in result.rows]
    released = [name for name, result in attacked.items() if any(f.startswith("released-") for f in result.files)]
    return Entry(
        **subject.exposure.model_dump(include=set(Exposure.model_fields) - {"attacks"}),
        attacks=tuple(dict.fromkeys([*subject.attacks, *played])),
        agent=card.name,
        method=card.method,
        task=card.task,
        train_seed=card.training.seed if card.training else None,
        train_settings=card.training.settings if card.training else None,
        weights_sha256=weights.fingerprint(agent.policy.state_dict()),
        structure=agent.structure,
        task_sample=plan.task_sample,
        hides_gradients=plan.target.hidden_gradients,
        constant=CERTIFICATES in done and done[CERTIFICATES].constant,
        huge_eps=done.get(AUDIT),
        stored=replay.store(agent, plan.out),
        prepared={name: result.files for name, result in attacked.items() if result.files},
        not_applicable=obstacles,
        notes=dict.fromkeys(released, "with the agent's released critic"),
        costs={name: result.costs for name, result in attacked.items() if result.costs},
        failed=failed,
    )


def play_borrowed(subject: Subject, protocol: Protocol, out: Path, resources: Resources) -> list[EpisodeRow]:
    """Only the episodes under the subject's borrowed attacks, named as in sarsa@new."""
    (plan,) = _plans([subject], protocol, out, resources)
    chains = [
        plan.cells(f"{name}{BORROWED}new", subject.attacks[name], lent) for name, lent in subject.borrowed.items()
    ]
    return [row for played in complete(chains, _workers([plan], resources), "measuring") for row in played.rows]


def certify(
    subjects: Sequence[Subject], protocol: Protocol, out: Path, resources: Resources, with_zero: bool
) -> list[CertificateRow]:
    """Only the certificates, at eps 0 too if `with_zero`."""
    plans = _plans(subjects, protocol, out, resources)
    chains = [plan.certify([0.0] * with_zero + list(plan.exposure.eps)) for plan in plans]
    return [row for found in complete(chains, _workers(plans, resources), "certifying") for row in found.rows]


def prepare(subjects: Sequence[Subject], protocol: Protocol, out: Path, resources: Resources) -> list[set[str]]:
    """Only the preparations. Returns, for each subject, the names of their files in the replay folder."""
    plans = _plans(subjects, protocol, out, resources)
    pairs = [
        (i, kind) for i, s in enumerate(subjects) for kind in s.attacks.values() if not kind.obstacle(plans[i].target)
    ]
    done = complete([plans[index].prepare(kind) for index, kind in pairs], _workers(plans, resources), "preparing")
    names: list[set[str]] = [set() for _ in subjects]
    for (index, _), (_, found) in zip(pairs, done, strict=True):
        names[index].update(found)
    return names
