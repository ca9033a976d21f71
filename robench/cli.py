"""The command line. Each command calls the function of the same name, which is imported only then."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import robench
from robench.errors import InputError, RobenchError, describe
from robench.gate import Tolerances
from robench.progress import say
from robench.reporting import text
from robench.specs.base import parse_assignments
from robench.specs.suite import DEFAULT_SUITE, DEFAULT_TIMEOUT

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
LIMITS = Tolerances()

_AGENT = "An agent's folder, a zoo name, a checkpoint, or package.module:factory. Repeatable."
Agents = Annotated[list[str] | None, Option(metavar="PATH", help=_AGENT)]
Envs = Annotated[list[str] | None, Option(metavar="ID", help="A Gymnasium id or package.module:factory. Repeatable.")]
EnvArgs = Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="An argument of the task. Repeatable.")]
Eps = Annotated[list[str] | None, Option(metavar="X", help="In the scale's units, as 0.075 or 1/255. Repeatable.")]
Config = Annotated[list[Path] | None, Option(metavar="FILE", help="SA-DDPG JSON or RL Zoo YAML, for each checkpoint.")]
Statistics = Annotated[list[Path] | None, Option(metavar="FILE", help="What VecNormalize.save wrote, for each zip.")]
Suite = Annotated[str, Option(metavar="NAME|FILE", help="See `robench list suites`.")]
Budget = Annotated[str, Option(metavar="NAME", help="quick, standard, paper or full.")]
Seed = Annotated[int, Option(metavar="N", help="The first episode's seed.")]
Jobs = Annotated[int | None, Option(metavar="N", help="Processes to use; by default one for each core.")]
Device = Annotated[str, Option(metavar="D", help="A torch device, such as cuda.")]
Methods = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="ibp, crown-ibp, crown, split, auto_lirpa or alpha-crown. Repeatable."),
]


def _described(env_arg: list[str] | None, config: list[Path] | None, vecnormalize: list[Path] | None) -> dict[str, Any]:
    return {"env_args": parse_assignments(env_arg or (), "--env-arg"), "config": config, "vecnormalize": vecnormalize}


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version.")] = False
) -> None:
    """How robust is a reinforcement-learning agent?

    Exit codes: 0 done, 1 regression found, 2 bad input or not comparable, 3 the run failed.
    """
    if version or context.invoked_subcommand is None:
        print(f"robench {robench.__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)


@app.command()
def run(
    suite: Suite = DEFAULT_SUITE,
    agent: Agents = None,
    env: Envs = None,
    attack: Annotated[list[str] | None, Option(metavar="NAME", help="See `robench list attacks`. Repeatable.")] = None,
    eps: Eps = None,
    episodes: Annotated[int | None, Option(metavar="N", help="Episodes a cell, in place of the budget's.")] = None,
    seed: Seed = 0,
    budget: Budget = "standard",
    stochastic: Annotated[bool, Option("--stochastic", help="Sample actions from the policy.")] = False,
    own_critics: Annotated[
        bool, Option("--own-critics", help="Ignore a SARSA critic that came with an agent.")
    ] = False,
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    bounds: Methods = None,
    jobs: Jobs = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler to do the jobs on.")] = None,
    device: Device = "cpu",
    timeout: Annotated[float, Option(metavar="SECONDS", help="After which a job counts as hanging.")] = DEFAULT_TIMEOUT,
    out: Annotated[Path | None, Option(metavar="DIR", help="By default results/<suite>.")] = None,
) -> None:
    """Attack, certify and rank agents: the zoo's, unless --agent is given. Run it again to resume."""
    results = robench.run(
        suite, agent=agent, env=env, attack=attack, eps=eps, episodes=episodes, seed=seed, budget=budget,
        stochastic=stochastic, own_critics=own_critics, bounds=bounds, jobs=jobs, cluster=cluster, device=device,
        timeout=timeout, out=out, **_described(env_arg, config, vecnormalize),
    )  # fmt: skip
    _show(results)


def _show(results: "robench.Results") -> None:
    print(results)
    say(f"\nwrote {results.folder / 'report.html'}, and the tables and plots beside it")


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A TOML file, or a name from `robench list recipes`.")],
    out: Annotated[Path, Option(metavar="DIR", help="The agent's folder.")],
    changes: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting. Repeatable.")] = None,
    device: Device = "cpu",
) -> None:
    """Train an agent. Run it again to resume."""
    card = robench.train(recipe, out=out, changes=parse_assignments(changes or (), "--set"), device=device)
    assert card.training is not None
    print(f"{out}: clean return {text.number(card.training.clean_return)} over {card.training.clean_episodes} episodes")


@app.command("import")
def import_agent(
    file: Annotated[str, Argument(help="A Stable-Baselines3 zip, or an SA-DDPG checkpoint.")],
    env: Annotated[str, Option(metavar="ID", help="A Gymnasium id or package.module:factory.")],
    out: Annotated[Path, Option(metavar="DIR", help="The agent's folder.")],
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    name: Annotated[str | None, Option(help="Its name in tables; by default the folder's.")] = None,
    method: Annotated[str | None, Option(help="How it was trained, for tables.")] = None,
) -> None:
    """Store a checkpoint as a robench agent."""
    card = robench.import_agent(
        file, env=env, out=out, name=name, method=method, **_described(env_arg, config, vecnormalize)
    )
    print(f"{out}: {card.method} on {card.task}" + (f", with the critic {card.sarsa.source}" if card.sarsa else ""))


@app.command()
def certify(
    agent: Annotated[list[str], Option(metavar="PATH", help=_AGENT)],
    eps: Eps = None,
    method: Methods = None,
    env: Envs = None,
    suite: Suite = DEFAULT_SUITE,
    seed: Seed = 0,
    budget: Budget = "standard",
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    states: Annotated[int | None, Option(metavar="N", help="States to certify, in place of the budget's.")] = None,
    device: Device = "cpu",
    out: Annotated[Path | None, Option(metavar="DIR", help="Also write certificates.csv here.")] = None,
) -> None:
    """Bound how far a perturbation can move an agent's actions."""
    described = _described(env_arg, config, vecnormalize)
    rows = robench.certify(
        agent,
        eps,
        method=method,
        env=env,
        suite=suite,
        seed=seed,
        budget=budget,
        states=states,
        device=device,
        out=out,
        **described,
    )
    print(text.certificates(rows))


@app.command()
def check(
    baseline: Annotated[Path, Option(metavar="DIR", help="The folder of an earlier run.")],
    run_dir: Annotated[Path | None, Argument(help="A finished run to judge, in place of --agent.")] = None,
    agent: Agents = None,
    env: Annotated[str | None, Option(metavar="ID", help="A checkpoint's task; by default the baseline's.")] = None,
    against: Annotated[str | None, Option(metavar="NAME", help="The baseline's agent, if that is unclear.")] = None,
    tolerance: Annotated[float, Option(help="The share of a return that may be lost.")] = LIMITS.tolerance,
    alpha: Annotated[float, Option(help="The significance level, over all cells.")] = LIMITS.alpha,
    certificate_tolerance: Annotated[
        float, Option(help="The share by which l2 may grow.")
    ] = LIMITS.certificate_tolerance,
    rate_tolerance: Annotated[float, Option(help="How far the certified rate may fall.")] = LIMITS.rate_tolerance,
    min_clean: Annotated[float | None, Option(metavar="RETURN", help="A floor on the clean return.")] = None,
    min_worst: Annotated[
        list[str] | None, Option(metavar="[EPS=]RETURN", help="A floor on the worst case, at one eps or at all.")
    ] = None,
    update: Annotated[bool, Option("--update-baseline", help="Accept the new run as the baseline.")] = False,
    env_arg: EnvArgs = None,
    config: Config = None,
    vecnormalize: Statistics = None,
    jobs: Jobs = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the new run and the summaries.")] = Path("results/check"),
    junit: Annotated[Path | None, Option(metavar="FILE", help="By default junit.xml in --out.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="By default summary.md in --out.")] = None,
) -> None:
    """Exit with 1 if an agent is more fragile than its baseline."""
    verdict = robench.check(
        baseline, run_dir, agent=agent, env=env, against=against, tolerance=tolerance, alpha=alpha,
        certificate_tolerance=certificate_tolerance, rate_tolerance=rate_tolerance, min_clean=min_clean,
        min_worst=_floors(min_worst or []), update=update, jobs=jobs, out=out, junit=junit, markdown=markdown,
        **_described(env_arg, config, vecnormalize),
    )  # fmt: skip
    print(verdict)
    if not (verdict.passed or verdict.updated):
        raise typer.Exit(1)


def _floors(words: list[str]) -> float | dict[str, float] | None:
    try:
        if len(words) == 1 and "=" not in words[0]:
            return float(words[0])
        return {eps: float(floor) for eps, floor in (word.split("=") for word in words)} or None
    except ValueError:
        raise InputError(
            "--min-worst takes one RETURN for every eps, or EPS=RETURN for each, as in 0.075=900"
        ) from None


@app.command()
def report(
    run_dirs: Annotated[list[Path], Argument(help="Folders of finished runs.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="By default the run's own, or results/report.")] = None,
) -> None:
    """Make a run's tables, plots and page again, or merge several runs."""
    _show(robench.report(*run_dirs, out=out))


@app.command()
def replay(
    run_dir: Annotated[Path, Argument(help="The folder of a finished run.")],
    agent: Annotated[str | None, Option(metavar="NAME", help="One of its agents, if it has several.")] = None,
    attack: Annotated[str | None, Option(metavar="NAME", help="By default the worst.")] = None,
    eps: Annotated[str | None, Option(metavar="X", help="By default the run's largest.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The episode's seed; by default the first.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="By default a GIF in the run's folder.")] = None,
) -> None:
    """Film a clean and an attacked episode side by side."""
    print(robench.replay(run_dir, agent=agent, attack=attack, eps=eps, seed=seed, out=out))


Listing = StrEnum("Listing", ["agents", "suites", "attacks", "recipes"])


@app.command("list")
def list_names(what: Listing) -> None:
    """Show what ships with robench."""
    print(text.columns(getattr(robench, f"list_{what}")()))


def main() -> None:
    """Every failure becomes one line and an exit code; ROBENCH_DEBUG=1 shows the traceback instead."""
    try:
        code = app(prog_name="robench", standalone_mode=False)
    except (Exception, SystemExit) as error:  # an exit in a user's code must not pass for a verdict
        if hasattr(error, "format_message"):  # the parser's own
            message, code = f"{' '.join(error.format_message().split()).rstrip('.')}; see --help", 2
        elif os.environ.get("ROBENCH_DEBUG"):
            raise
        elif isinstance(error, RobenchError):
            message, code = describe(error), error.exit_code
        else:
            message, code = f"{describe(error)}; set ROBENCH_DEBUG=1 for the traceback", 3
        say(f"error: {text.printable(message)}")
    if code == 130:
        say("interrupted; run the command again to resume")
    sys.exit(code or 0)
