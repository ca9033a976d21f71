"""`run` and `certify`."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from robench.api import smoothing
from robench.api.results import Results
from robench.attacks import ATTACKS
from robench.errors import InputError
from robench.importers import AgentLike, EnvLike
from robench.nn import compute
from robench.progress import hidden_deprecations, warn
from robench.reporting.folder import CERTIFICATES_START, claim, publish
from robench.runner import Workspace
from robench.runner.execution.schedule import OutdatedError
from robench.runner.execution.workers import Resources
from robench.runner.track_store import TrackStore
from robench.specs.base import validate
from robench.specs.faults import FaultSuite
from robench.specs.manifest import MANIFEST, RunSettings
from robench.specs.poison import is_poison, load_poison_suite
from robench.specs.suite import DEFAULT_SUITE, DEFAULT_TIMEOUT, Budget
from robench.storage import csvfile, earlier, files
from robench.storage.files import StrPath
from robench.storage.records import CERTIFICATES, CertificateRow, load_manifest
from robench.storage.smoothing import SmoothingRow
from robench.studies import benchmark, poison, poison_request, request
from robench.studies import smoothing as smoothing_study
from robench.studies.agent_request import AgentRequest, Files, Statistics, many
from robench.studies.request import AttackLike, RunOptions


@compute.one_thread()
@hidden_deprecations()
def run(
    suite: StrPath | None = None,
    *,
    agent: AgentLike | Sequence[AgentLike] | None = None,
    env: EnvLike | Sequence[EnvLike] | None = None,
    attack: AttackLike | Sequence[AttackLike] | None = None,
    eps: float | str | Sequence[float | str] | None = None,
    grid_only: bool = False,
    episodes: int | None = None,
    seed: int = 0,
    budget: str = "standard",
    units: str = "task",
    stochastic: bool = False,
    smooth: float | None = None,
    samples: int | None = None,
    own_critics: bool = False,
    env_args: Mapping[str, Any] | None = None,
    config: Files = None,
    vecnormalize: Statistics = None,
    bounds: str | Sequence[str] | None = None,
    jobs: int | None = None,
    cluster: str | None = None,
    device: str = "cpu",
    timeout: float = DEFAULT_TIMEOUT,
    out: StrPath | None = None,
) -> Results:
    """Attack and certify agents, and write the run's folder. Calling it again resumes.

    Args:
        suite: A name from `list_suites`, or a TOML file. It gives the attacks, the budgets, and each task's scale and
            eps. By default `mujoco-linf`, or `robots` for a robot.
        agent: One agent or a list: a folder, a zoo name, a checkpoint, an exported policy, a Stable-Baselines3 model, a
            torch module or `package.module:factory`. `Named` gives one a name. By default the zoo's agents on the
            suite's tasks. A poison suite takes the names of its own agents.
        env: The task, as a Gymnasium id or a function that makes it: one for all agents, or a list with one for each.
            Without `agent`, it picks among the zoo's tasks.
        attack: One attack or a list, in place of the suite's: a name from `list_attacks`, `package.module:Class`, or
            a subclass of `Attack`. In a suite of faults, each is a fault's name or a subclass of `Fault`.
        eps: One value or a list, in place of the suite's grid, such as 0.075 or "1/255". It multiplies the scale. For
            a poison suite it is the share of rewards that are corrupted, and for a fault its level.
        grid_only: Whether to leave out the eps that some suites add to their grid to find where each agent breaks.
            None are added to `eps` either.
        episodes: How many episodes to play for each agent, attack and eps, in place of the budget's.
        seed: The first episode's seed. The others count up from it.
        budget: How much work to do: `quick`, `standard`, `paper`, `full`, or another that the suite defines.
        units: What eps multiplies: the `task`'s scale, which is the same for all agents, or each `agent`'s own
            normaliser, as some papers have it.
        stochastic: Whether actions are sampled from the policy, which must then be Gaussian or categorical.
        smooth: Puts each agent behind median smoothing, or the majority vote for discrete actions. It is the noise's
            standard deviation, and multiplies the same scale as eps.
        samples: How many noisy copies of each observation `smooth` takes; by default 100.
        own_critics: Whether to train SARSA critics even for an agent that was imported with one.
        env_args: Keyword arguments for the task.
        config: The SA-DDPG JSON or RL Zoo YAML file of a checkpoint that needs one, or a list with one for each.
        vecnormalize: For a Stable-Baselines3 agent: what `VecNormalize.save` wrote, the `VecNormalize` itself, or
            "none". For several, a list with one for each.
        bounds: One or more bound methods for the certificates, in place of the suite's. `output_bounds` names them.
        jobs: How many processes to use; by default one for each core. The results do not depend on it.
        cluster: The address of a Dask scheduler to do the jobs on, in place of local processes.
        device: The torch device to use, such as `cuda`.
        timeout: The seconds after which one job counts as hanging.
        out: The run's folder; by default `results/<suite>`, whose earlier run is then kept in `results/earlier`.

    Raises:
        InputError: If a file, name or setting cannot be used.
        RunError: If some of the work failed. The rest is finished and written first.
    """
    agents = AgentRequest(agent, env, env_args, config, vecnormalize, smooth, samples)
    options = RunOptions(budget, episodes, seed, stochastic, many(bounds), own_critics, units)
    resources = Resources(jobs, cluster, device, timeout)
    grid = request.eps_of(many(eps))
    if suite is None and any(name in ATTACKS for name in many(attack)):
        suite = DEFAULT_SUITE  # which plays the attacks on a robot too
    suite = agents.suite(suite, DEFAULT_SUITE)
    if is_poison(suite):
        if agents.has_details or own_critics or bounds or units != "task" or (smooth, samples) != (None, None):
            raise InputError(f"{suite} trains its own agents; leave out the options that describe or certify one")
        trained = load_poison_suite(suite)
        workspace = _workspace(poison_request.settings_of(trained, options, grid), out, resources)
        entries = poison_request.entries_of(trained, workspace.settings, many(agent), many(env), many(attack))
        measure = partial(poison.measure, entries, workspace)
        keys = {entry.key for entry in entries}
    else:
        loaded = request.open_suite(suite)
        workspace = _workspace(options.settings(loaded), out, resources)
        plans = request.plans_of(agents.open(loaded), loaded, workspace, grid, many(attack))
        measure = partial(benchmark.measure, plans, find_breaking=loaded.breaking and not grid and not grid_only)
        keys = {plan.subject.names for plan in plans}
    folder = workspace.folder
    with files.exclusive(folder):
        claim(folder)
        if out is not None:
            _warn_of_replacing(folder, keys)
        measured, errors = _consistently(measure)
        if out is None:
            earlier.keep_run(folder, [measured])
        written = publish(measured)
        if workspace.tracks and not errors:
            workspace.tracks.drop()
    request.raise_failures(errors, written)
    return Results(measured)


def _workspace(settings: RunSettings, out: StrPath | None, resources: Resources) -> Workspace:
    folder = Path("results", files.safe_name(settings.suite)) if out is None else Path(out)
    return Workspace(settings, folder, resources, tracks=TrackStore(folder))


def _consistently(measure: Callable[[], benchmark.Measured]) -> benchmark.Measured:
    """Measure until no finished job that had to be played again has changed, as it may on another CPU."""
    while True:
        try:
            return measure()
        except OutdatedError as error:
            warn(f"{error}, so what followed from them is done again")


def _warn_of_replacing(folder: Path, keys: set[tuple[str, str]]) -> None:
    with suppress(InputError):
        if others := [entry.label for entry in load_manifest(folder).agents if entry.key not in keys]:
            more = f" and {len(others) - 1} more" if others[1:] else ""
            warn(f"{folder} holds results for {others[0]}{more}, which this run replaces at its end")


class _CertifyOptions(TypedDict, total=False):
    method: str | Sequence[str] | None
    env: EnvLike | Sequence[EnvLike] | None
    suite: StrPath
    seed: int
    budget: str
    units: str
    env_args: Mapping[str, Any] | None
    config: Files
    vecnormalize: Files
    jobs: int | None
    device: str
    out: StrPath | None


@overload
def certify(
    agent: AgentLike | Sequence[AgentLike],
    eps: float | str | Sequence[float | str] | None = None,
    *,
    states: int | None = None,
    **options: Unpack[_CertifyOptions],
) -> list[CertificateRow]: ...


@overload
def certify(
    agent: AgentLike | Sequence[AgentLike],
    eps: float | str | Sequence[float | str] | None = None,
    *,
    sigma: float,
    episodes: int | None = None,
    attacked_episodes: int | None = None,
    confidence: float | None = None,
    least_return: float | None = None,
    **options: Unpack[_CertifyOptions],
) -> list[SmoothingRow]: ...


@compute.one_thread()
@hidden_deprecations()
def certify(
    agent: AgentLike | Sequence[AgentLike],
    eps: float | str | Sequence[float | str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    env: EnvLike | Sequence[EnvLike] | None = None,
    suite: StrPath = DEFAULT_SUITE,
    seed: int = 0,
    budget: str = "standard",
    units: str = "task",
    env_args: Mapping[str, Any] | None = None,
    config: Files = None,
    vecnormalize: Statistics = None,
    states: int | None = None,
    sigma: float | None = None,
    episodes: int | None = None,
    attacked_episodes: int | None = None,
    confidence: float | None = None,
    least_return: float | None = None,
    jobs: int | None = None,
    device: str = "cpu",
    out: StrPath | None = None,
) -> list[CertificateRow] | list[SmoothingRow]:
    """Bound how far a perturbation can move an agent's actions, or with smoothing how far it can lower its return.

    Args:
        agent: One agent or a list, in any form that `run` takes.
        eps: One budget or a list. It is for each step, and by default the suite's. With smoothing it is the l2 norm
            over a whole episode, and by default 0, 0.5, 1, 1.5 and 2 times `sigma`.
        method: One or more of `ibp`, `crown-ibp`, `crown`, `split`, `auto_lirpa` and `alpha-crown`, by default the
            suite's. Or `smoothing` alone.
        env: A Gymnasium id or a function that makes the task, for agents that do not name their own.
        suite: The name or file of the suite that gives the scale, the norm and the default eps.
        seed: The first episode's seed.
        budget: The suite's budget, which sets the number of states and the attacks' effort.
        units: What eps and sigma multiply: the `task`'s scale, or each `agent`'s own normaliser.
        env_args: Arguments of the task.
        config: The SA-DDPG JSON or RL Zoo YAML of each checkpoint.
        vecnormalize: The file that `VecNormalize.save` wrote for each zip.
        states: How many visited states to certify, in place of the budget's.
        sigma: For smoothing, which needs it: the noise's standard deviation, in units of the scale.
        episodes: For smoothing: how many episodes the certificate rests on; by default 1000.
        attacked_episodes: For smoothing: how many episodes to attack at each eps, and about how many to choose the
            attack with. By default it equals `episodes`, and 0 leaves the attack out.
        confidence: For smoothing: the chance that all of an agent's bounds are true; by default 0.95.
        least_return: For smoothing: a return that no episode can fall below, which a bound on the mean needs. By
            default it follows from the task's `floor` in the suite, if there is one.
        jobs: Processes to use. By default smoothing uses one for each core, and the other methods one.
        device: The torch device of the networks.
        out: A folder for certificates.csv, or for smoothing.csv, smoothing_noise.csv and smoothing.png. An earlier
            certificate there is kept in its subfolder `earlier`.

    Returns:
        The rows of that CSV file. Those of smoothing also hold the noise to deploy, as `noise_std`.
    """
    grid = request.eps_of(many(eps))
    loaded = request.open_suite(suite)
    if isinstance(loaded, FaultSuite):
        raise InputError(f"{suite}: holds faults, which have no certificates; give a suite of observation attacks")
    options = {"sigma": sigma, "episodes": episodes, "attacked_episodes": attacked_episodes}
    options |= {"confidence": confidence, "least_return": least_return}
    noise = smoothing.settings_of(many(method), states, options)
    resources = Resources(1 if jobs is None and not noise else jobs, device=device, timeout=1e8)
    protocol = RunOptions(budget, seed=seed, bounds=() if noise else many(method), units=units).settings(loaded)
    wanted = AgentRequest(agent, env, env_args, config, vecnormalize)
    if noise:
        agents = wanted.open(loaded)
        with smoothing.work_folder(out) as folder:
            plans = request.plans_of(
                agents, loaded, Workspace(protocol, folder, resources), (), smoothing_study.ATTACKS
            )
            smoothed = smoothing_study.certify(plans, noise, noise.budgets(grid))
            if out is not None:
                smoothing.write(Path(out), smoothed)
        return smoothed

    if states is not None:
        changed = validate(Budget, protocol.budget.plain() | {"certified_states": states}, "--states")
        protocol = protocol.model_copy(update={"budget": changed})
    if out is not None and Path(out, MANIFEST).exists():
        raise InputError(f"{out}: holds a run, whose {CERTIFICATES} would be lost; choose another --out")
    if out is not None:
        files.require_ours(Path(out, CERTIFICATES), CERTIFICATES_START)
    with tempfile.TemporaryDirectory() as scratch:
        plans = request.plans_of(wanted.open(loaded), loaded, Workspace(protocol, Path(scratch), resources), grid, ())
        rows = benchmark.certify(plans, with_zero=0 in grid)
    if out is not None:
        with files.exclusive(Path(out)):
            earlier.write_keeping(Path(out), {CERTIFICATES: csvfile.encoded(CertificateRow._fields, rows)})
    return rows
