"""`check`. Comparing two stored runs needs no torch, so what does is imported late."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robench import gate
from robench.errors import InputError, RobenchError
from robench.gate import Tolerances, Verdict
from robench.gate.verdict import Finding
from robench.progress import hidden_deprecations, warn
from robench.specs.base import validate
from robench.specs.manifest import MANIFEST
from robench.storage import files, records
from robench.storage.files import StrPath
from robench.storage.records import Run

if TYPE_CHECKING:
    from robench.importers import AgentLike, EnvLike

DEFAULTS = Tolerances()
CHECK_MARK = ".check"


@hidden_deprecations()
def check(
    baseline: StrPath,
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
    update: bool = False,
    env_args: Mapping[str, Any] | None = None,
    config: StrPath | Sequence[StrPath] | None = None,
    vecnormalize: StrPath | Sequence[StrPath] | None = None,
    jobs: int | None = None,
    out: StrPath = "results/check",
    junit: StrPath | None = None,
    markdown: StrPath | None = None,
) -> Verdict:
    """Judge a finished `run`, or an `agent` under the baseline's own protocol. A regression raises no error.

    The arguments are the options of `robench check`.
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
    }
    limits, folder = validate(Tolerances, settings, "options"), Path(out)
    if folder.resolve() == Path(baseline).resolve():
        raise InputError(f"{folder}: --out would overwrite the baseline; choose another, and use --update-baseline")
    summaries = Path(junit or folder / "junit.xml"), Path(markdown or folder / "summary.md")
    for path in summaries:
        _clear(path)
    with files.exclusive(folder):
        try:
            old = records.load(Path(baseline)).select()
            if run is not None:
                pairs = gate.pair_agents(old, new := records.load(Path(run)))
                verdict = gate.compare(old, new, pairs, limits)
            else:
                _claim(folder, old)
                from robench.api.rerun_baseline import rerun_baseline
                from robench.api.setup import many
                from robench.importers import Context, contexts

                placed = contexts(many(agent), Context(env, env_args or {}), many(config), many(vecnormalize))
                agents = list(zip(many(agent), placed, strict=True))
                new, pairs, verdict = rerun_baseline(old, agents, against, limits, folder, jobs)
            checked = {entry.key for entry, _ in pairs}
            if left := [entry.label for entry in old.manifest.agents if entry.key not in checked]:
                verdict = replace(verdict, warnings=[*verdict.warnings, f"not checked: {', '.join(left)}"])
            if update:
                verdict = _updated(old.select(lambda entry: entry.key not in checked), new, verdict)
        except RobenchError as error:
            with suppress(RobenchError):
                _summarise(Verdict([Finding(str(baseline), "the check can be made", False, str(error))]), *summaries)
            raise
        _summarise(verdict, *summaries)
    for warning in verdict.warnings:
        warn(warning)
    return verdict


def _summarise(verdict: Verdict, junit: Path, markdown: Path) -> None:
    files.write(junit, verdict.junit())
    files.write(markdown, verdict.markdown())


def _claim(folder: Path, baseline: Run) -> None:
    """Make sure that the baseline can be replayed into `folder`, where only an earlier check may be replaced."""
    if baseline.manifest.protocol.poisons:
        raise InputError(
            f"{baseline.folder}: a poison suite trains its own agents; run it again, and give that run's folder"
        )
    if (folder / MANIFEST).exists() and not (folder / CHECK_MARK).exists():
        raise InputError(f"{folder}: holds a run, which would be lost; choose another --out, or delete it")
    files.write(folder / CHECK_MARK, "")


def _clear(summary: Path) -> None:
    """An earlier pass must not outlive a check that ends in an error."""
    if summary.is_dir():
        raise InputError(f"{summary}: is a folder; give --junit and --markdown the name of a file")
    if summary.is_file():
        with summary.open("rb") as stream:
            ours = b"robench check" in stream.read(300)
        if ours:
            summary.unlink()


def _updated(rest: Run, new: Run, verdict: Verdict) -> Verdict:
    """Put `new` in the baseline's folder, beside the `rest` of its agents."""
    from robench.reporting.merging import merge

    if not all(finding.acceptable for finding in verdict.failures):
        refusal = "the baseline was not updated, since results are missing or below a floor"
        return replace(verdict, warnings=[*verdict.warnings, refusal])
    rest.require_complete(rest.manifest.agents)
    new.require_complete(new.manifest.agents)
    with files.exclusive(rest.folder):
        merge([new.select(), *([rest] if rest.manifest.agents else [])], rest.folder)
    return replace(verdict, updated=True)
