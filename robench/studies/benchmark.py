"""Running every job of some plans, and gathering the results into a run's records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from robench import plugins
from robench.attacks import Sarsa, Search
from robench.errors import InputError, RobenchError
from robench.nn import weights
from robench.policies import DiscretePolicy
from robench.progress import warn
from robench.runner import (
    attacking,
    certifying,
    clean_episodes,
    faulting,
    playing,
    preparing,
    stored_agents,
    witnessing,
)
from robench.runner.attacking import Attacked
from robench.runner.certifying import ActionCertificates, ReturnCertificates
from robench.runner.execution.jobs import Chain, open_store
from robench.runner.execution.schedule import attempt, complete
from robench.runner.execution.workers import Workers
from robench.runner.faulting import Faulting
from robench.runner.plan import Plan
from robench.runner.provenance import versions
from robench.runner.run_facts import with_facts
from robench.specs.manifest import AgentRecord, HugeEps, Manifest, RunSettings, ThreatSettings, WitnessFile
from robench.storage.falsified import withdraw_falsified
from robench.storage.records import CLEAN, SEARCH, CertificateRow, EpisodeRow, Run
from robench.zoo import Agent

CERTIFICATES, CERTIFIED_RETURN, AUDIT = "certificates", "certified return", "self-audit"  # work that is no attack
WITNESSES, RANDOM_POLICY = "witnesses", "a random policy"
NOT_REPEATABLE = "the task does not repeat an episode from its seed and actions"


class Measured(NamedTuple):
    """The run holds whatever finished."""

    run: Run
    errors: list[RobenchError]


@dataclass
class _Results:
    """What has finished of one plan, and the cause for whatever failed."""

    episodes: dict[str, Attacked] = field(default_factory=dict)
    faults: dict[str, Faulting] = field(default_factory=dict)
    random_return: float | None = None
    actions: ActionCertificates = field(default_factory=lambda: ActionCertificates([], False, False))
    returns: ReturnCertificates = field(default_factory=lambda: ReturnCertificates([], False))
    huge_eps: HugeEps | None = None
    witnesses: tuple[WitnessFile, ...] | None = ()  # None for a task that does not repeat its episodes
    failed: dict[str, str] = field(default_factory=dict)


class _Work(NamedTuple):
    name: str
    chain: Chain[Any]
    keep: Callable[[Any], None]


def check_measurable(agent: Agent, settings: RunSettings) -> None:
    if settings.action_mode == "stochastic" and not agent.policy.stochastic:
        raise InputError(f"{agent.origin}: has no action distribution that robench can sample; leave out --stochastic")


def workers_for(plans: Sequence[Plan]) -> Workers:
    workspace = plans[0].workspace
    open_store(workspace.folder)
    return Workers(workspace.resources, (plan.agent.card.task.env for plan in plans))


def _expected_cost(plan: Plan) -> float:
    episodes = len(plan.workspace.settings.seeds)
    cost, attacked = plan.pace.playing(episodes, attacked=False), episodes * len(plan.threat.eps)
    for name in plan.playable:
        if issubclass(plan.all_attacks[name], Search):
            cost += plan.pace.searching(attacked, plan.owner_of(name)[0].target.budget.search.steps)
        else:
            cost += plan.pace.playing(attacked, attacked=True)
    return cost + sum(faulting.expected_cost(plan, fault) for fault in plan.playable_faults.values())


def _work(plan: Plan, results: _Results) -> list[_Work]:
    if plan.threat.eps and not plan.playable:
        reasons = "; ".join(f"{name}: {why}" for name, why in plan.not_applicable.items())
        warn(f"{plan.agent.origin}: no attack applies, so it has no worst case ({reasons})")
    work = [
        _Work(name, attacking.play_attack(plan, name), partial(results.episodes.__setitem__, name))
        for name in (*plan.playable, CLEAN)
    ]
    if not plan.threat.span and (plan.threat.eps or plan.threat.faults):
        work.append(_Work(RANDOM_POLICY, playing.random_level(plan), partial(setattr, results, "random_return")))
    if plan.threat.faults:
        return work + [
            _Work(name, faulting.play_fault(plan, name, fault), partial(results.faults.__setitem__, name))
            for name, fault in plan.playable_faults.items()
        ]
    if plan.threat.eps:
        work.append(_Work(AUDIT, playing.play_huge_eps(plan), partial(setattr, results, "huge_eps")))
    if plan.playable:
        work.append(_Work(WITNESSES, witnessing.store_witnesses(plan), partial(setattr, results, "witnesses")))
    work.append(
        _Work(CERTIFICATES, certifying.certify_actions(plan, plan.threat.eps), partial(setattr, results, "actions"))
    )
    if isinstance(plan.agent.policy, DiscretePolicy):
        work.append(_Work(CERTIFIED_RETURN, certifying.certify_returns(plan), partial(setattr, results, "returns")))
    return work


def measure(plans: Sequence[Plan]) -> Measured:
    """Play and certify the plans of one workspace, going on from whatever its folder holds of this work already."""
    task_facts = [plan.task_facts for plan in plans]  # first, so that a false declaration is refused before any work
    workspace, results, errors = plans[0].workspace, [_Results() for _ in plans], []
    work = [(own, part) for plan, own in zip(plans, results, strict=True) for part in _work(plan, own)]
    outcomes = attempt(
        [part.chain for _, part in work], workers_for(plans), "measuring", sum(map(_expected_cost, plans))
    )
    for (own, part), outcome in zip(work, outcomes, strict=True):
        if isinstance(outcome, RobenchError):
            own.failed[part.name] = str(outcome)
            errors.append(outcome)
        else:
            part.keep(outcome)

    episodes: list[EpisodeRow] = []
    for plan, own in zip(plans, results, strict=True):
        rows = attacking.joined(own.episodes[n] for n in (CLEAN, *plan.playable) if n in own.episodes).rows
        rows += [row for name in plan.threat.faults if name in own.faults for row in own.faults[name].rows(plan, name)]
        episodes += clean_episodes.with_step_caps(plan.agent, rows)
        clean_episodes.warn_of_odd_episodes(plan.agent, rows)
    run = Run(
        Manifest(protocol=workspace.settings, agents=tuple(map(_record, plans, results)), versions=versions()),
        episodes,
        [row for own in results for row in own.actions.rows],
        workspace.folder,
        certified_returns=[row for own in results for row in own.returns.rows],
    )
    return Measured(with_facts(withdraw_falsified(run), plans, task_facts), errors)


def _record(plan: Plan, results: _Results) -> AgentRecord:
    agent, card = plan.agent, plan.agent.card
    attacked = {name: results.episodes[name] for name in plan.playable if name in results.episodes}
    played = attacking.joined(results.episodes.values())
    released = [name for name in attacked if issubclass(plan.all_attacks[name], Sarsa)]
    unrepeatable = {name: NOT_REPEATABLE for name, result in attacked.items() if not result.repeatable}
    borrowed = [row.attack for result in attacked.values() for row in result.played.rows]
    record = AgentRecord(
        **plan.threat.model_dump(include=set(ThreatSettings.model_fields) - {"attacks"}),
        attacks=tuple(dict.fromkeys([*plan.all_attacks, *borrowed])),
        agent=card.name,
        method=card.method,
        task=card.task,
        train_seed=card.known_train_seed,
        train_settings=card.training.settings if card.training else None,
        weights_sha256=weights.fingerprint(agent.policy.state_dict()),
        structure=agent.structure,
        code=plan.code or None,
        policy_code=agent.sources or None,
        task_sample=plan.task_behaviour.sample,
        deterministic=plan.deterministic and not (played.drew or unrepeatable) and results.witnesses is not None,
        recurrent=agent.policy.initial_state(1) is not None,
        hides_gradients=plan.target.hidden_gradients,
        constant=results.actions.constant,
        falsified="bounds" if results.actions.falsified else "return" if results.returns.falsified else None,
        huge_eps=results.huge_eps,
        stored=stored_agents.store(agent, plan.workspace.folder),
        prepared={name: result.preparation.files for name, result in attacked.items() if result.preparation.files},
        not_applicable=plan.not_applicable | unrepeatable,
        notes=dict.fromkeys(
            released if Sarsa.uses_released_critic(plan.target) else (), "with the agent's released critic"
        ),
        costs={name: result.costs for name, result in attacked.items() if result.costs},
        failed=results.failed,
        convergence=attacked[SEARCH].convergence if SEARCH in attacked else (),
        witnesses=results.witnesses or (),
        factory=agent.origin if agent.structure and plugins.is_reference(agent.origin) else None,
        random_return=results.random_return,
    )
    return _with_faults(record, plan, results.faults) if plan.threat.faults else record


def _with_faults(record: AgentRecord, plan: Plan, played: Mapping[str, Faulting]) -> AgentRecord:
    faults = dict(record.faults)
    for name, own in played.items():
        notes = tuple(level.note for level in own.levels)
        unconverged = tuple(level.level for level in own.levels if level.unconverged)
        faults[name] = faults[name].model_copy(update={"notes": notes, "unconverged": unconverged or None})
    changes = {
        "attacks": tuple(faults),
        "faults": faults,
        "not_applicable": {
            name: fault.why_not_applicable for name, fault in faults.items() if fault.why_not_applicable
        },
        "prepared": {name: own.preparation.files for name, own in played.items() if own.preparation.files},
        "costs": {
            name: own.preparation.costs | {f"{name} episodes": own.simulated}
            for name, own in played.items()
            if own.simulated
        },
        "witnesses": tuple(file for name, own in played.items() for file in own.keep_witnesses(plan, name)),
    }
    return record.model_copy(update=changes)


def play_episodes(plans: Sequence[Plan]) -> list[list[EpisodeRow]]:
    """Only each plan's episodes: clean, under each attack with the search, and under each fault."""

    def attacked(plan: Plan, name: str) -> Chain[list[EpisodeRow]]:
        return (yield from attacking.play_attack(plan, name)).played.rows

    def faulted(plan: Plan, name: str) -> Chain[list[EpisodeRow]]:
        return (yield from faulting.play_fault(plan, name, plan.threat.faults[name])).rows(plan, name)

    wanted = [(plan, attacked(plan, name)) for plan in plans for name in (CLEAN, *plan.playable)]
    wanted += [(plan, faulted(plan, name)) for plan in plans for name in plan.playable_faults]
    done = complete([chain for _, chain in wanted], workers_for(plans), "measuring")
    return [[row for (own, _), rows in zip(wanted, done, strict=True) if own is plan for row in rows] for plan in plans]


def certify(plans: Sequence[Plan], with_zero: bool) -> list[CertificateRow]:
    """Only the certificates, at eps 0 too if `with_zero`."""
    chains = [certifying.certify_actions(plan, [*([0.0] if with_zero else []), *plan.threat.eps]) for plan in plans]
    return [row for found in complete(chains, workers_for(plans), "certifying") for row in found.rows]


def prepare(plans: Sequence[Plan]) -> list[set[str]]:
    """Only the preparations. Returns, for each plan, the names of their files in the replay folder."""
    wanted = [(plan, kind) for plan in plans for name, kind in plan.attacks.items() if name not in plan.not_applicable]
    done = complete([preparing.prepare(plan, kind) for plan, kind in wanted], workers_for(plans), "preparing")
    return [
        {name for (own, _), found in zip(wanted, done, strict=True) if own is plan for name in found.files}
        for plan in plans
    ]
