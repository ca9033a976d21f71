"""`tolerance`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from robench.importers import AgentLike, EnvLike
from robench.nn import compute
from robench.progress import hidden_deprecations, warn
from robench.reporting import levels, page, text
from robench.runner import workers_for
from robench.runner.execution.schedule import complete
from robench.runner.execution.workers import Resources
from robench.specs.base import Spec, validate
from robench.specs.faults import FAULT_SUITE
from robench.specs.manifest import MANIFEST
from robench.specs.suite import DEFAULT_TIMEOUT, MAX_EPISODES
from robench.storage import earlier, files, records, tolerances
from robench.storage.files import StrPath
from robench.storage.tolerances import DEFAULT_FOLDER, DEFAULT_KEEP, Keep, Tolerance
from robench.studies import request
from robench.studies.agent_request import AgentRequest, Files, Statistics, many
from robench.studies.probe_choice import Probing
from robench.studies.request import AttackLike, RunOptions
from robench.studies.tolerance import Goal, find_tolerance

if TYPE_CHECKING:
    from pandas import DataFrame

WORK = ".tolerance"  # the folder for its finished jobs


class _Options(Spec):
    keep: Keep
    max_episodes: Annotated[int, Field(ge=2, le=MAX_EPISODES)] | None


@dataclass(frozen=True)
class Tolerances:
    """What `tolerance` found. It prints as a table, and a sentence for each agent.

    Attributes:
        found: One for each agent, and each attack or fault.
        folder: Where the files lie.
    """

    found: Sequence[Tolerance]
    folder: Path

    @property
    def table(self) -> "DataFrame":
        """The rows of tolerance.csv, as a pandas DataFrame."""
        from pandas import DataFrame

        return DataFrame([tolerances.row_of(each) for each in self.found])

    def __repr__(self) -> str:
        sentences = "\n".join(map(text.printable, levels.sentences(self.found)))
        return f"{text.columns(levels.table(self.found))}\n\n{sentences}"


@compute.one_thread()
@hidden_deprecations()
def tolerance(
    agent: AgentLike | Sequence[AgentLike] | None = None,
    *,
    env: EnvLike | Sequence[EnvLike] | None = None,
    suite: StrPath = FAULT_SUITE,
    attack: AttackLike | Sequence[AttackLike] | None = None,
    keep: float = DEFAULT_KEEP,
    episodes: int | None = None,
    max_episodes: int | None = None,
    seed: int = 0,
    budget: str = "standard",
    units: str = "task",
    stochastic: bool = False,
    env_args: Mapping[str, Any] | None = None,
    config: Files = None,
    vecnormalize: Statistics = None,
    jobs: int | None = None,
    cluster: str | None = None,
    device: str = "cpu",
    timeout: float = DEFAULT_TIMEOUT,
    out: StrPath = DEFAULT_FOLDER,
) -> Tolerances:
    """Find the largest level of each attack or fault at which an agent keeps a share of its clean return.

    Args:
        agent: One agent or a list, in any form that `run` takes. By default the zoo's on the suite's tasks.
        env: A Gymnasium id or a function that makes the task, for agents that do not name their own.
        suite: The name or file of a suite of faults or of observation attacks. It gives the units and the first level.
        attack: One attack or fault, or a list; by default each of the suite's. `combined` is the worst of all of the
            suite's observation attacks.
        keep: The share of the clean return to keep, and of the clean success rate where the task reports one. A cost
            may grow by the rest, so by 20% at 0.8.
        episodes: How many episodes each level starts with, in place of the budget's.
        max_episodes: The most episodes at a level. By default 80 to 300, the more the shorter they are, or 20 where it
            is searched. To confirm an answer takes at least 17, whatever this says.
        seed: The first episode's seed.
        budget: The suite's budget, which sets the search's effort.
        units: What a level on the scale multiplies: the `task`'s scale, or each `agent`'s own normaliser.
        stochastic: Whether actions are sampled from the policy.
        env_args: Arguments of the task.
        config: The SA-DDPG JSON or RL Zoo YAML of each checkpoint.
        vecnormalize: The VecNormalize statistics of each Stable-Baselines3 agent.
        jobs: How many processes to use; by default one for each core. The results do not depend on it.
        cluster: The address of a Dask scheduler to do the jobs on.
        device: The torch device of the networks.
        timeout: The seconds after which one job counts as hanging.
        out: The folder for tolerance.csv and tolerance.html. Tolerances of other agents or faults there are kept. If
            it holds a run, that run's page shows them too. Those that the default folder loses go to `results/earlier`.
    """
    options = validate(_Options, {"keep": keep, "max_episodes": max_episodes}, "options")
    loaded = request.open_suite(suite)
    folder = Path(out)
    run_options = RunOptions(budget, episodes, seed, stochastic, units=units)
    probing = Probing(loaded, run_options, folder / WORK, Resources(jobs, cluster, device, timeout))
    agents = AgentRequest(agent, env, env_args, config, vecnormalize).open(loaded)
    probes = probing.probes(agents, many(attack))
    goal = Goal(options.keep, options.max_episodes)
    with files.exclusive(folder):
        tolerances.claim(folder)
        older = tolerances.load(folder)
        files.write(folder / WORK / ".gitignore", "*\n")
        workers = workers_for([probe.plan for probe in probes])
        found = complete([find_tolerance(probe, goal) for probe in probes], workers, "bisecting")
        kept = _merged(older, found)
        _keep_replaced(folder, older, kept)
        tolerances.save(folder, kept)
        files.write(folder / tolerances.PAGE, page.tolerance_page(kept))
        if (folder / MANIFEST).exists():
            page.refresh(records.load(folder, with_leaderboard=False))
    return Tolerances(found, folder)


def _subject(found: Tolerance) -> tuple[str, ...]:
    return found.env, found.agent, found.weights_sha256, found.conditions


def _merged(older: Sequence[Tolerance], found: Sequence[Tolerance]) -> list[Tolerance]:
    """Put the new tolerances among the older ones, but for those of a namesake with other weights or conditions."""
    names = {(each.env, each.agent) for each in found}
    subjects = set(map(_subject, found))
    latest = {}
    for each in (*older, *found):
        if (each.env, each.agent) not in names or _subject(each) in subjects:
            latest[each.env, each.agent, each.keep, each.attack] = each
    order = [(each.env, each.agent) for each in (*older, *found)]
    return sorted(latest.values(), key=lambda each: (order.index((each.env, each.agent)), each.keep))


def _keep_replaced(folder: Path, older: Sequence[Tolerance], kept: Sequence[Tolerance]) -> None:
    """Copy away the default folder's files, if they hold a tolerance that the new ones will not."""
    staying = [each.plain() for each in kept]
    lost = [each for each in older if each.plain() not in staying]
    if not lost:
        return
    if folder != Path(DEFAULT_FOLDER):
        warn(f"{folder} held other tolerances of {lost[0].env}/{lost[0].agent}, which these replace")
        return
    names = tolerances.RECORDS, tolerances.TABLE, tolerances.PAGE
    earlier.keep_files(folder, names, earlier.next_folder(folder), "tolerances")
