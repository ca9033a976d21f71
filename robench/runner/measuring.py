"""Running every job of some plans, and gathering the results into a run's records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from robench.attacks import Sarsa
from robench.errors import InputError, RobenchError
from robench.nn import weights
from robench.policies import DiscretePolicy
from robench.progress import warn
from robench.runner import certifying, playing, preparing, stored_agents
from robench.runner.certifying import ActionCertificates, ReturnCertificates
from robench.runner.execution.jobs import Chain, open_store
from robench.runner.execution.schedule import attempt, complete
from robench.runner.execution.workers import Workers
from robench.runner.plan import Plan
from robench.runner.provenance import versions
from robench.specs.manifest import AgentRecord, HugeEps, Manifest, RunSettings, ThreatSettings
from robench.storage.falsified import withdraw_falsified
from robench.storage.records import BORROWED, CLEAN, CertificateRow, EpisodeRow, Run
from robench.zoo import Agent

CERTIFICATES, CERTIFIED_RETURN, AUDIT = "certificates", "certified return", "self-audit"  # work that is no attack


class Measured(NamedTuple):
    """The run holds whatever finished."""

    run: Run
    errors: list[RobenchError]


class _Attacked(NamedTuple):
    rows: list[EpisodeRow]
    files: tuple[str, ...]
    costs: dict[str, int]


@dataclass
class _Results:
    """What has finished of one plan, and the cause for whatever failed."""

    episodes: dict[str, _Attacked] = field(default_factory=dict)
    actions: ActionCertificates = field(default_factory=lambda: ActionCertificates([], False, False))
    returns: ReturnCertificates = field(default_factory=lambda: ReturnCertificates([], False))
    huge_eps: HugeEps | None = None
    failed: dict[str, str] = field(default_factory=dict)


class _Work(NamedTuple):
    name: str
    chain: Chain[Any]
    keep: Callable[[Any], None]


def check_measurable(agent: Agent, settings: RunSettings) -> None:
    if settings.action_mode == "stochastic" and not agent.policy.stochastic:
        raise InputError(f"{agent.origin}: has no action distribution that robench can sample; leave out --stochastic")


def _workers(plans: Sequence[Plan]) -> Workers:
    workspace = plans[0].workspace
    open_store(workspace.folder)
    return Workers(workspace.resources, (plan.agent.card.task.env for plan in plans))


def _clean(plan: Plan) -> Chain[_Attacked]:
    played = yield from playing.play_cells(plan, CLEAN, None, {})
    return _Attacked(played.rows, (), {})


def _attack(plan: Plan, name: str) -> Chain[_Attacked]:
    kind = plan.attacks[name]
    preparation = yield from preparing.prepare(plan, kind)
    rows, simulated = yield from playing.play_cells(plan, name, kind, preparation.tensors)
    lent = plan.borrowed.get(name)
    if lent and weights.fingerprint(lent) != weights.fingerprint(preparation.tensors):
        rows += (yield from playing.play_cells(plan, f"{name}{BORROWED}baseline", kind, lent)).rows
    return _Attacked(
        rows, preparation.files, preparation.costs | ({f"{name} episodes": simulated} if simulated else {})
    )


def _work(plan: Plan, results: _Results) -> list[_Work]:
    work = []
    if plan.threat.eps:
        playable = [name for name in plan.attacks if name not in plan.not_applicable]
        if not playable:
            reasons = "; ".join(f"{name}: {why}" for name, why in plan.not_applicable.items())
            warn(f"{plan.agent.origin}: no attack applies, so it has no worst case ({reasons})")
        work += [_Work(name, _attack(plan, name), partial(results.episodes.__setitem__, name)) for name in playable]
        work.append(_Work(AUDIT, playing.play_huge_eps(plan), partial(setattr, results, "huge_eps")))
    work.append(_Work(CLEAN, _clean(plan), partial(results.episodes.__setitem__, CLEAN)))
    work.append(
        _Work(CERTIFICATES, certifying.certify_actions(plan, plan.threat.eps), partial(setattr, results, "actions"))
    )
    if isinstance(plan.agent.policy, DiscretePolicy):
        work.append(_Work(CERTIFIED_RETURN, certifying.certify_returns(plan), partial(setattr, results, "returns")))
    return work


def measure(plans: Sequence[Plan]) -> Measured:
    """Play and certify the plans of one workspace, going on from whatever its folder holds of this work already."""
    workspace, results, errors = plans[0].workspace, [_Results() for _ in plans], []
    work = [(own, part) for plan, own in zip(plans, results, strict=True) for part in _work(plan, own)]
    outcomes = attempt([part.chain for _, part in work], _workers(plans), "measuring")
    for (own, part), outcome in zip(work, outcomes, strict=True):
        if isinstance(outcome, RobenchError):
            own.failed[part.name] = str(outcome)
            errors.append(outcome)
        else:
            part.keep(outcome)

    episodes: list[EpisodeRow] = []
    for plan, own in zip(plans, results, strict=True):
        episodes += [row for name in (CLEAN, *plan.attacks) if name in own.episodes for row in own.episodes[name].rows]
    run = Run(
        Manifest(protocol=workspace.settings, agents=tuple(map(_record, plans, results)), versions=versions()),
        episodes,
        [row for own in results for row in own.actions.rows],
        workspace.folder,
        certified_returns=[row for own in results for row in own.returns.rows],
    )
    return Measured(withdraw_falsified(run), errors)


def _record(plan: Plan, results: _Results) -> AgentRecord:
    agent, card = plan.agent, plan.agent.card
    attacked = {name: results.episodes[name] for name in plan.attacks if name in results.episodes}
    played = [row.attack for result in attacked.values() for row in result.rows]
    released = [name for name in attacked if issubclass(plan.attacks[name], Sarsa)]
    return AgentRecord(
        **plan.threat.model_dump(include=set(ThreatSettings.model_fields) - {"attacks"}),
        attacks=tuple(dict.fromkeys([*plan.attacks, *played])),
        agent=card.name,
        method=card.method,
        task=card.task,
        train_seed=card.training.seed if card.training else None,
        train_settings=card.training.settings if card.training else None,
        weights_sha256=weights.fingerprint(agent.policy.state_dict()),
        structure=agent.structure,
        task_sample=plan.task_behaviour.sample,
        hides_gradients=plan.target.hidden_gradients,
        constant=results.actions.constant,
        falsified="bounds" if results.actions.falsified else "return" if results.returns.falsified else None,
        huge_eps=results.huge_eps,
        stored=stored_agents.store(agent, plan.workspace.folder),
        prepared={name: result.files for name, result in attacked.items() if result.files},
        not_applicable=plan.not_applicable,
        notes=dict.fromkeys(
            released if Sarsa.uses_released_critic(plan.target) else (), "with the agent's released critic"
        ),
        costs={name: result.costs for name, result in attacked.items() if result.costs},
        failed=results.failed,
    )


def play_borrowed(plan: Plan) -> list[EpisodeRow]:
    """Only the episodes under the plan's borrowed attacks, named as in sarsa@new."""
    chains = [
        playing.play_cells(plan, f"{name}{BORROWED}new", plan.attacks[name], lent)
        for name, lent in plan.borrowed.items()
    ]
    return [row for played in complete(chains, _workers([plan]), "measuring") for row in played.rows]


def certify(plans: Sequence[Plan], with_zero: bool) -> list[CertificateRow]:
    """Only the certificates, at eps 0 too if `with_zero`."""
    chains = [certifying.certify_actions(plan, [*([0.0] if with_zero else []), *plan.threat.eps]) for plan in plans]
    return [row for found in complete(chains, _workers(plans), "certifying") for row in found.rows]


def prepare(plans: Sequence[Plan]) -> list[set[str]]:
    """Only the preparations. Returns, for each plan, the names of their files in the replay folder."""
    wanted = [(plan, kind) for plan in plans for name, kind in plan.attacks.items() if name not in plan.not_applicable]
    done = complete([preparing.prepare(plan, kind) for plan, kind in wanted], _workers(plans), "preparing")
    return [
        {name for (own, _), found in zip(wanted, done, strict=True) if own is plan for name in found.files}
        for plan in plans
    ]
