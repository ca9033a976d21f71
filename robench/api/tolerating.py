"""`tolerance`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from robench.api import setup
from robench.api.probing import Probing
from robench.api.setup import AttackLike, Files, Statistics, many
from robench.importers import AgentLike, EnvLike
from robench.nn import compute
from robench.progress import hidden_deprecations
from robench.reporting import levels, page, text
from robench.runner import tolerating
from robench.runner.execution.schedule import complete
from robench.runner.execution.workers import Resources
from robench.runner.measuring import workers_for
from robench.specs.base import Spec, validate
from robench.specs.faults import FAULT_SUITE
from robench.specs.manifest import MANIFEST
from robench.specs.suite import DEFAULT_TIMEOUT, MAX_EPISODES
from robench.storage import files, records, tolerances
from robench.storage.files import StrPath
from robench.storage.tolerances import DEFAULT_KEEP, Keep, Tolerance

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

        return DataFrame([{name: getattr(each, name) for name in tolerances.COLUMNS} for each in self.found])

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
    out: StrPath = "results/tolerance",
) -> Tolerances:
    """Find the largest level of each attack or fault at which an agent keeps a share of its clean return.

    Args:
        agent: One agent or a list, in any form that `run` takes. By default the zoo's on the suite's tasks.
        env: A Gymnasium id or a function that makes the task, for agents that do not name their own.
        suite: The name or file of a suite of faults or of observation attacks. It gives the units and the first level.
        attack: One attack or fault, or a list; by default each of the suite's. `combined` is the worst of all of the
            suite's observation attacks.
        keep: The share of the clean return to keep, counted from a random policy's return.
        episodes: How many episodes each level starts with, in place of the budget's.
        max_episodes: The most episodes at a level that stays undecided; by default 80, or 20 where it is searched.
            Confirming an answer may take more.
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
            it holds a run, that run's page shows them too.
    """
    options = validate(_Options, {"keep": keep, "max_episodes": max_episodes}, "options")
    loaded, folder = setup.open_suite(suite), Path(out)
    settings = partial(
        setup.protocol_of, budget=budget, episodes=episodes, seed=seed, stochastic=stochastic, units=units
    )
    probing = Probing(loaded, folder / WORK, Resources(jobs, cluster, device, timeout), settings)
    probes = probing.probes(
        setup.open_agents(many(agent), many(env), loaded, env_args, config, vecnormalize), many(attack)
    )
    goal = tolerating.Goal(options.keep, options.max_episodes)
    with files.exclusive(folder):
        tolerances.claim(folder)
        earlier = tolerances.load(folder)
        files.write(folder / WORK / ".gitignore", "*\n")
        workers = workers_for([probe.plan for probe in probes])
        found = complete([tolerating.find_tolerance(probe, goal) for probe in probes], workers, "bisecting")
        kept = _merged(earlier, found)
        tolerances.save(folder, kept)
        files.write(folder / tolerances.PAGE, page.tolerance_page(kept))
        if (folder / MANIFEST).exists():
            page.refresh(records.load(folder, with_leaderboard=False))
    return Tolerances(found, folder)


def _merged(earlier: Sequence[Tolerance], found: Sequence[Tolerance]) -> list[Tolerance]:
    """An agent whose weights or conditions have changed loses all of its earlier tolerances."""
    newest = {(each.env, each.agent): (each.weights_sha256, each.conditions) for each in (*earlier, *found)}
    latest = {(each.env, each.agent, each.keep, each.attack): each for each in (*earlier, *found)}
    current = [
        each for each in latest.values() if (each.weights_sha256, each.conditions) == newest[each.env, each.agent]
    ]
    return sorted(current, key=lambda each: (list(newest).index((each.env, each.agent)), each.keep))
