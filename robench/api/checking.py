"""`check`. Comparing two stored runs needs no torch, so what does is imported late."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench import gate
from robench.errors import InputError, RobenchError
from robench.gate import Tolerances, Verdict, floors
from robench.gate.comparable import pair_agents, simulator_changes
from robench.gate.verdict import DEFAULT_FOLDER, Finding
from robench.progress import hidden_deprecations, warn
from robench.specs.base import validate
from robench.specs.manifest import MANIFEST, AgentRecord
from robench.storage import earlier, files, records, tolerances
from robench.storage.falsified import upgrade_falsified
from robench.storage.files import StrPath
from robench.storage.records import Run

if TYPE_CHECKING:
    from robench.importers import AgentLike, Context, EnvLike

DEFAULTS = Tolerances()
CHECK_MARK = ".check"
# How robench's own summaries begin, so that they are told from a user's notes that merely mention the command.
JUNIT_START = re.compile(rb'<\?xml[^>]*>\s*<testsuites>\s*<testsuite [^>]*name="robench check"')
MARKDOWN_START = re.compile(rb"## robench check (passed all|failed|left) \d")


@hidden_deprecations()
def check(
    baseline: StrPath | None = None,
    run: StrPath | None = None,
    *,
    agent: "AgentLike | Sequence[AgentLike] | None" = None,
    env: "EnvLike | None" = None,
    against: str | None = None,
    tolerance: float = DEFAULTS.tolerance,
    alpha: float = DEFAULTS.alpha,
    certificate_tolerance: float = DEFAULTS.certificate_tolerance,
    rate_tolerance: float = DEFAULTS.rate_tolerance,
    min_clean: float | None = None,
    min_worst: float | Mapping[float, float] | Mapping[str, float] | None = None,
    min_tolerance: Mapping[str, float | str] | None = None,
    keep: float | None = None,
    suite: StrPath | None = None,
    budget: str | None = None,
    max_episodes: int | None = None,
    strict: bool = DEFAULTS.strict,
    update: bool = False,
    env_args: Mapping[str, Any] | None = None,
    config: StrPath | Sequence[StrPath] | None = None,
    vecnormalize: StrPath | Sequence[StrPath] | None = None,
    jobs: int | None = None,
    out: StrPath = DEFAULT_FOLDER,
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> Verdict:
    """Judge an `agent`, measured as the baseline's was, or a finished `run`. A regression raises no error.

    The verdict is true when nothing failed. A check that the seeds cannot decide fails too, unless `strict` is False.

    Args:
        baseline: The folder of an earlier run, or of a robot's margins. Without one, only the floors are checked.
        run: The folder of a finished run to judge, in place of `agent`. Nothing is played then.
        agent: One or several new agents: a folder, a zoo name, a checkpoint, a torch module or `package.module:name`.
        env: The task of a checkpoint or module, as a Gymnasium id or a function. By default the baseline's.
        against: The name of the baseline's agent that the new one succeeds, where that is unclear.
        tolerance: The share of a return or of a margin that may be lost.
            The share of episodes that fail may rise by half of it.
        alpha: The chance of error that the tests may take: of passing a drop of twice the tolerance, of passing a
            floor by luck, and of any false alarm in the whole check.
        certificate_tolerance: The share by which the certified l2 may grow, and the certified return may fall.
        rate_tolerance: How far the certified rate may fall.
        min_clean: A floor on the mean clean return.
        min_worst: A floor on the mean worst-case return: one for every eps, or a mapping from eps to floor.
        min_tolerance: Floors on tolerances: for each fault or attack by name, a level at which the agent must be shown
            to keep a share of its clean return.
        keep: That share, by default 0.8. A cost may grow by the rest. Without it, a robot must not fall.
        suite: Without a baseline, the suite that the floors refer to. By default `mujoco-linf` for the floors on
            returns, and `mujoco-faults` for those on tolerances. With a robot's margins, the suite that gave them.
        budget: Without a baseline, the suite's budget; by default `standard`.
        max_episodes: The most seeds on which each side plays, the baseline's included, for a check that is undecided.
            By default 5000, or 500 where each is searched.
        strict: Whether a check that stays undecided fails.
        update: Whether to accept the new run as the baseline, even a regression.
        env_args: Keyword arguments for the task. By default the baseline's.
        config: The configuration file of a checkpoint that needs one, or one for each such agent.
        vecnormalize: The VecNormalize statistics of a Stable-Baselines3 agent, or a file for each such agent.
        jobs: How many processes play. By default one for each core.
        out: The folder for the new run and the summaries. The default one's last run goes to `results/earlier`.
        junit: The file for the JUnit summary. By default junit.xml in `out`.
        markdown: The file for the Markdown summary. By default summary.md in `out`.
    """
    if (run is None) == (no_agent := agent is None or (isinstance(agent, list | tuple) and not agent)):
        raise InputError("give either a run's folder or --agent, and not both")
    if no_agent and any((env, against, env_args, config, vecnormalize)):
        raise InputError("--env, --env-arg, --against, --config and --vecnormalize go with --agent; leave them out")
    settings = {
        "tolerance": tolerance,
        "alpha": alpha,
        "certificate_tolerance": certificate_tolerance,
        "rate_tolerance": rate_tolerance,
        "min_clean": min_clean,
        "min_worst": min_worst,
        "min_tolerance": min_tolerance or {},
        "keep": keep,
        "max_episodes": max_episodes,
        "strict": strict,
    }
    limits, folder = validate(Tolerances, settings, "options"), Path(out)
    of_margins = baseline is not None and tolerances.holds_no_run(Path(baseline))
    if of_margins and update:
        raise InputError(f"{baseline}: holds margins; to accept new ones, run robench tolerance with it as --out")
    if of_margins and (run is not None or keep is not None or min_worst is not None):
        raise InputError(f"{baseline}: holds margins; give --agent, and neither a run, --keep nor --min-worst")
    if (budget or (suite and not of_margins)) and (baseline is not None or run is not None):
        raise InputError("--suite and --budget describe what is played without a baseline; leave them out")
    if baseline is None and (against or update):
        raise InputError("--against and --update-baseline need a baseline; give --baseline")
    if baseline is None and (min_clean, min_worst, limits.min_tolerance) == (None, None, {}):
        raise InputError("there is nothing to check against; give --baseline, or a floor such as --min-tolerance")
    if baseline is not None and folder.resolve() == Path(baseline).resolve():
        raise InputError(f"{folder}: --out would overwrite the baseline; choose another, and use --update-baseline")
    summaries = Path(junit or folder / "junit.xml"), Path(markdown or folder / "summary.md")
    _clear(summaries[0], JUNIT_START, named=bool(junit))
    _clear(summaries[1], MARKDOWN_START, named=bool(markdown))
    with files.exclusive(folder):
        try:
            if run is not None:
                verdict = _of_stored_run(baseline, Path(run), limits, update)
            else:
                from robench.importers import Context, contexts
                from robench.studies.agent_request import AgentRequest, many
                from robench.studies.check.floors import without_baseline
                from robench.studies.check.margins import against_margins

                agents = AgentRequest(agent, env, env_args, config, vecnormalize)
                if baseline is None:
                    with _replacing_a_check(folder):
                        verdict = without_baseline(agents, suite, budget or "standard", limits, folder, jobs)
                elif of_margins:
                    verdict = against_margins(Path(baseline), agents, against, suite, limits, folder, jobs)
                else:
                    placed = contexts(many(agent), Context(env, env_args or {}), many(config), many(vecnormalize))
                    given = list(zip(many(agent), placed, strict=True))
                    verdict = _of_agents(Path(baseline), given, against, limits, folder, jobs, update)
        except RobenchError as error:
            with suppress(RobenchError):
                _summarise(
                    Verdict([Finding(str(baseline or run or "the agent"), "the check can be made", False, str(error))]),
                    *summaries,
                )
            raise
        _summarise(verdict, *summaries)
    for warning in verdict.warnings:
        warn(warning)
    return verdict


def _of_stored_run(baseline: StrPath | None, run: Path, limits: Tolerances, update: bool) -> Verdict:
    old = None if baseline is None else upgrade_falsified(records.load(Path(baseline)).select())
    new = upgrade_falsified(records.load(run))
    pairs = pair_agents(old, new) if old else []
    judged = [record for _, record in pairs if record] if old else new.manifest.agents
    tolerated = [
        floors.on_grid(new, record, name, level, limits)
        for record in judged
        for name, level in limits.min_tolerance.items()
        if not new.gaps(record)  # that fails by itself
    ]
    if old is None:
        on_returns = [each for record in judged for each in floors.without_baseline(new, record, limits)]
        return Verdict([*on_returns, *tolerated])
    verdict = gate.compare(old, new, pairs, limits)
    return _finished(old, new, pairs, replace(verdict, findings=[*verdict.findings, *tolerated]), update)


def _of_agents(
    baseline: Path,
    agents: "Sequence[tuple[AgentLike, Context]]",
    against: str | None,
    limits: Tolerances,
    folder: Path,
    jobs: int | None,
    update: bool,
) -> Verdict:
    from robench.studies.check.baseline import rerun_baseline

    old = upgrade_falsified(records.load(baseline).select())
    if old.manifest.protocol.poisons:
        raise InputError(f"{baseline}: a poison suite trains its own agents; run it again, and give that run's folder")
    with _replacing_a_check(folder):
        new, pairs, verdict = rerun_baseline(old.on_grid(), agents, against, limits, folder, jobs, update)
    return _finished(old, new, pairs, verdict, update)


def _finished(
    old: Run, new: Run, pairs: Sequence[tuple[AgentRecord, AgentRecord | None]], verdict: Verdict, update: bool
) -> Verdict:
    checked = {entry.key for entry, _ in pairs}
    if left := [entry.label for entry in old.manifest.agents if entry.key not in checked]:
        verdict = replace(verdict, warnings=[*verdict.warnings, f"not checked: {', '.join(left)}"])
    return _updated(old.select(lambda entry: entry.key not in checked), new, verdict) if update else verdict


def _summarise(verdict: Verdict, junit: Path, markdown: Path) -> None:
    files.write(junit, verdict.junit())
    files.write(markdown, verdict.markdown())


@contextmanager
def _replacing_a_check(folder: Path) -> Iterator[None]:
    """Let a check write its run into `folder`, at the loss of nothing but an earlier check's run.

    A mark there holds the hash of that run. If another command has since put a run in its place, that one is kept.
    The default folder keeps every run anyway.
    """
    mark = folder / CHECK_MARK
    if (folder / MANIFEST).exists() and not mark.exists():
        raise InputError(f"{folder}: holds a run, which would be lost; choose another --out, or delete it")
    if not mark.exists():
        files.write(mark, "")
    if folder != Path(DEFAULT_FOLDER) and mark.read_bytes() != _hash_of_run(folder).encode():
        earlier.keep_run(folder, [])
    try:
        yield
    finally:
        files.write(mark, _hash_of_run(folder))


def _hash_of_run(folder: Path) -> str:
    paths = [folder / MANIFEST, folder / records.EPISODES]
    return files.digest([path.read_bytes().hex() for path in paths if path.is_file()])


def _clear(summary: Path, start: re.Pattern[bytes], named: bool) -> None:
    """Remove an earlier summary, so that a pass does not outlive a check that ends in an error.

    Someone else's file is refused, unless the user `named` it as the one to write.
    """
    if summary.is_dir():
        raise InputError(f"{summary}: is a folder; give --junit and --markdown the name of a file")
    if summary.is_file():
        with summary.open("rb") as stream:
            ours = start.match(stream.read(400))
        if ours:
            summary.unlink()
    if not named:
        files.require_ours(summary, signature=None)


def _updated(rest: Run, new: Run, verdict: Verdict) -> Verdict:
    """Put `new` in the baseline's folder, beside the `rest` of its agents."""
    from robench.reporting.merging import merge

    if not all(finding.acceptable for finding in verdict.failures):
        refusal = "the baseline was not updated, since results are missing or not shown to meet a floor"
        return replace(verdict, warnings=[*verdict.warnings, refusal])
    rest.require_complete(rest.manifest.agents)
    new.require_complete(new.manifest.agents)
    before = rest.manifest.versions
    after = new.manifest.versions
    other_software = simulator_changes(before, after) or before.get("robench") != after.get("robench")
    if rest.manifest.agents and other_software:
        # The other agents' episodes are still the old software's, so later checks must play the baseline again.
        new = replace(new, manifest=new.manifest.model_copy(update={"versions": before}))
    with files.exclusive(rest.folder):
        merge([new.select(), *([rest] if rest.manifest.agents else [])], rest.folder)
    return replace(verdict, updated=True)
