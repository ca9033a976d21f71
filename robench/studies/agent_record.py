"""From all that was gathered of one agent to its record in `run.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

from robench import plugins
from robench.attacks import Sarsa
from robench.nn import weights
from robench.planning import policy_facts
from robench.reporting import audit
from robench.reporting.methods import UNKNOWN_METHODS
from robench.runner import Episodes, Plan, stored_agents
from robench.runner.cells import Preparation
from robench.runner.certification import ActionCertificates, ReturnCertificates
from robench.runner.episodes import Played
from robench.runner.line_up import Battery
from robench.specs.card import Card
from robench.specs.faced import RowName
from robench.specs.facts import TaskFacts, proved, unknown
from robench.specs.faults import FaultRecord
from robench.specs.fragility import Fragility
from robench.specs.manifest import AgentRecord, Convergence, HugeEps, ThreatSettings, WitnessFile
from robench.storage.records import BREAKING, CLEAN, SEARCH, Run

NOT_REPEATABLE = "the task does not repeat an episode from its seed and actions"
RELEASED_CRITIC = "with the agent's released critic"


@dataclass
class Gathered:
    """What has finished of one plan, and the cause for whatever failed."""

    plan: Plan
    task_facts: TaskFacts
    batteries: Sequence[Battery]
    find_breaking: bool = False
    by_row: dict[str, Episodes] = field(default_factory=dict)  # each adversary's, with any that it borrowed
    witnesses: dict[str, list[WitnessFile] | None] = field(default_factory=dict)  # None where episodes do not repeat
    fragility: dict[str, list[Fragility]] = field(default_factory=dict)  # by the fault's name
    random_return: float | None = None
    huge_eps: HugeEps | None = None
    actions: ActionCertificates = field(default_factory=lambda: ActionCertificates([], False, False))
    returns: ReturnCertificates = field(default_factory=lambda: ReturnCertificates([], False))
    failed: dict[str, str] = field(default_factory=dict)

    @property
    def episodes(self) -> Episodes:
        """All of them, in the order of the leaderboard."""
        rows = [CLEAN, *(each.row.text for battery in self.batteries for each in battery.playable), BREAKING]
        return sum((self.by_row[row] for row in rows if row in self.by_row), Episodes())


def of(gathered: Gathered) -> AgentRecord:
    """Make the record, and store the agent's weights beside it."""
    plan = gathered.plan
    agent = plan.agent
    card = agent.card
    episodes = gathered.episodes
    adversaries = [adversary for battery in gathered.batteries for adversary in battery.adversaries]
    names = [adversary.row.text for adversary in adversaries]
    borrowed = [played.cell.adversary.row.text for played in episodes if played.cell.adversary.row.lender]
    rows = {name: own for name in names if (own := episodes.of_row(name))}
    obstacles = {adversary.row.text: adversary.obstacle for adversary in adversaries if adversary.obstacle}
    unrepeatable = {name: NOT_REPEATABLE for name, own in rows.items() if not own.repeatable}
    repeats = episodes.repeatable and None not in gathered.witnesses.values()
    deterministic = plan.deterministic and repeats and not episodes.under(plan.target.threat).drew
    with_sarsa = [each.row.text for each in adversaries if each.kind and issubclass(each.kind, Sarsa)]
    released = [name for name in with_sarsa if name in rows and Sarsa.uses_released_critic(plan.target)]
    witnesses = [file for battery in gathered.batteries for file in gathered.witnesses.get(battery.faced.name) or ()]
    clean = episodes.of_row(CLEAN)
    added = episodes.of_row(BREAKING)
    settings = plan.threat.model_dump(include=set(ThreatSettings.model_fields) - {"attacks", "faults", "task_facts"})
    return AgentRecord(
        **settings,
        attacks=tuple(dict.fromkeys([*names, *borrowed])),
        faults={name: _with_notes(fault, episodes.of_row(name), clean) for name, fault in plan.threat.faults.items()},
        task_facts=_as_played(gathered.task_facts, episodes, plan.deterministic and not deterministic),
        agent=card.name,
        method=_method(card, plan.threat),
        task=card.task,
        train_seed=card.known_train_seed,
        train_settings=card.training.settings if card.training else None,
        weights_sha256=weights.fingerprint(agent.policy.state_dict()),
        structure=agent.structure,
        code=plan.code or None,
        policy_code=agent.sources or None,
        task_sample=plan.subject.task_behaviour.sample,
        deterministic=deterministic,
        recurrent=agent.policy.initial_state(1) is not None,
        hides_gradients=plan.target.hidden_gradients,
        constant=gathered.actions.constant,
        falsified="bounds" if gathered.actions.falsified else "return" if gathered.returns.falsified else None,
        huge_eps=gathered.huge_eps,
        stored=stored_agents.store(agent, plan.workspace.folder),
        prepared={name: files for name, own in rows.items() if (files := _prepared_files(own))},
        not_applicable=obstacles | unrepeatable,
        notes=dict.fromkeys(released, RELEASED_CRITIC),
        costs={name: costs for name, own in (rows | {BREAKING: added}).items() if own and (costs := _costs(own))},
        failed=gathered.failed,
        convergence=tuple(filter(None, map(_convergence, episodes.of_row(SEARCH)))),
        added_eps=tuple(played.cell.level for played in added) or None,
        witnesses=tuple(witnesses),
        factory=agent.origin if agent.structure and plugins.is_reference(agent.origin) else None,
        fragility=tuple(each for falls in gathered.fragility.values() for each in falls) or None,
        random_return=gathered.random_return,
    )


def _method(card: Card, threat: ThreatSettings) -> str:
    """Name any smoothing as a part of the method, so that no table pools the agent with bare ones."""
    if threat.smoothing is None:
        return card.method
    return f"{card.name if card.method in UNKNOWN_METHODS else card.method} + {threat.smoothing}"


def with_policy_facts(run: Run, plans: Sequence[Plan]) -> Run:
    """Add the facts about each policy. They come last, since the run's certificates show what can be bounded."""
    records = []
    for record, plan in zip(run.manifest.agents, plans, strict=True):
        certificates = [row for row in run.certificates if (row.env, row.agent) == record.key]
        records.append(record.model_copy(update={"policy_facts": policy_facts.gather(plan.target, certificates)}))
    return replace(run, manifest=run.manifest.model_copy(update={"agents": tuple(records)}))


def _as_played(probed: TaskFacts, episodes: Episodes, proved_random: bool) -> TaskFacts:
    """Correct the facts of a short probe by what whole episodes have shown."""
    changes = {}
    if any(episode.outcome.success is not None for played in episodes for episode in played.episodes):
        changes["reports_success"] = proved(True, "the info of its steps")
    if proved_random:
        changes["random_after_reset"] = unknown("an episode drew at random or did not repeat, so it counts as random")
    return probed.model_copy(update=changes)


def _preparations(row: Episodes) -> list[Preparation]:
    """List what was prepared for one row: for its adversary, and for any guide that has no row of its own."""
    adversary = row.played[0].cell.adversary
    with_rows = {start.row for start in adversary.starts}
    prepared = [adversary, *(guide for guide in adversary.guides if guide.row not in with_rows)]
    return [each.preparation for each in prepared if each.preparation]


def _prepared_files(row: Episodes) -> tuple[str, ...]:
    return tuple(name for preparation in _preparations(row) for name in preparation.files)


def _costs(row: Episodes) -> dict[str, int]:
    """Count one row's simulator steps by stage."""
    name = row.played[0].cell.adversary.row
    costs: dict[str, int] = {}
    for preparation in _preparations(row):
        costs |= {RowName(stage, name.included).text: steps for stage, steps in preparation.costs.items()}
    if simulated := sum(played.simulated for played in row):
        costs[f"{name.text} episodes"] = simulated
    return costs


def _convergence(played: Played) -> Convergence | None:
    progress = [each for each in played.progress if each is not None]
    if not progress:
        return None
    gain = fmean(each.late_gain for each in progress)
    return Convergence(eps=played.cell.level, late_gain=gain, settled=all(each.settled for each in progress))


def _with_notes(fault: FaultRecord, row: Episodes, clean: Episodes) -> FaultRecord:
    """Note, for each level, the way that was worst, and whether the search was still gaining when it ended."""
    notes = []
    unconverged = []
    for played in row:
        remarks = [played.remark]
        gains = [each.late_gain for each in played.progress if each and not each.settled]
        if gains and sum(gains) / len(played.progress) > audit.notable_gain(played.mean, clean.played[0].mean):
            remarks.append(audit.GAINING)
            unconverged.append(played.cell.level)
        notes.append("; ".join(filter(None, remarks)))
    return fault.model_copy(update={"notes": tuple(notes), "unconverged": tuple(unconverged) or None})
