"""`run` and `certify`."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from robench import compute, csvfile, files, runner
from robench.api import setup
from robench.api.results import Results
from robench.api.setup import AttackLike, many
from robench.errors import InputError
from robench.files import StrPath
from robench.importers import AgentLike, Context, EnvLike
from robench.records import CERTIFICATES, CertificateRow
from robench.reporting.folder import publish
from robench.specs.manifest import MANIFEST
from robench.specs.suite import DEFAULT_SUITE


@compute.one_thread()
def run(
    suite: StrPath = DEFAULT_SUITE,
    *,
    agent: AgentLike | Sequence[AgentLike] | None = None,
    env: EnvLike | Sequence[EnvLike] | None = None,
    attack: AttackLike | Sequence[AttackLike] | None = None,
    eps: float | str | Sequence[float | str] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    budget: str = "standard",
    stochastic: bool = False,
    own_critics: bool = False,
    env_args: Mapping[str, Any] | None = None,
    config: StrPath | None = None,
    vecnormalize: StrPath | None = None,
    jobs: int | None = None,
    out: StrPath | None = None,
) -> Results:
    """Attack and certify agents, and write the run's folder. Calling it again resumes.

    `agent` is a folder, a zoo name, a checkpoint, a torch module or `package.module:factory`; without one, the zoo
    is measured. `env` is a Gymnasium id or a function that makes the task. These two, `attack` and `eps` take one
    value or a list. The other arguments are the options of `robench run`.
    """
    setup.check_jobs(jobs)
    grid, loaded = setup.eps_of(many(eps)), setup.open_suite(suite)
    protocol = setup.protocol_of(loaded, budget, episodes, seed, stochastic).model_copy(
        update={"own_critics": own_critics}
    )
    agents = setup.open_agents(many(agent), many(env), Context(None, env_args or {}, config, vecnormalize), loaded)
    subjects = setup.subjects_of(agents, loaded, protocol, grid, many(attack))
    folder = Path("results", files.safe_name(loaded.name)) if out is None else Path(out)
    with files.exclusive(folder):
        measured = runner.measure(subjects, protocol, folder, jobs)
        publish(measured)
    return Results(measured)


@compute.one_thread()
def certify(
    agent: AgentLike | Sequence[AgentLike],
    eps: float | str | Sequence[float | str] | None = None,
    *,
    method: str | Sequence[str] | None = None,
    env: EnvLike | Sequence[EnvLike] | None = None,
    suite: StrPath = DEFAULT_SUITE,
    seed: int = 0,
    budget: str = "standard",
    env_args: Mapping[str, Any] | None = None,
    config: StrPath | None = None,
    vecnormalize: StrPath | None = None,
    out: StrPath | None = None,
) -> list[CertificateRow]:
    """The certificates that `run` would give, without the attacks. With `out`, they go to its certificates.csv."""
    grid, loaded = setup.eps_of(many(eps)), setup.open_suite(suite)
    protocol = setup.protocol_of(loaded, budget, None, seed, stochastic=False, bounds=many(method))
    if out is not None and Path(out, MANIFEST).exists():
        raise InputError(f"{out}: holds a run, whose {CERTIFICATES} would be lost; choose another --out")
    agents = setup.open_agents(many(agent), many(env), Context(None, env_args or {}, config, vecnormalize), loaded)
    subjects = setup.subjects_of(agents, loaded, protocol, grid, ())
    with tempfile.TemporaryDirectory() as scratch:
        rows = runner.certify(subjects, protocol, Path(scratch), with_zero=0 in grid)
    if out is not None:
        with files.exclusive(Path(out)):
            csvfile.write(Path(out, CERTIFICATES), CertificateRow._fields, rows)
    return rows
