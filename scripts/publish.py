"""Make a folder of `leaderboards/`, with a README that gives its commands. Run it again to resume.

    python scripts/publish.py NAME
    python scripts/publish.py NAME --from RUN_DIR...

With --from, the runs are not made, but taken from the folders that the board's commands wrote earlier. A board keeps
its CSV files, run.json, the Markdown, each task's main plot and any other that the docs link to. Of its weights and
prepared attacks it keeps those that the zoo does not ship, so it can serve as a baseline. It keeps no witnesses.
released_ppo.py makes the one other board.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import robench
from robench.nn import weights
from robench.planning.threat_settings import SHIPPED
from robench.reporting import drawing
from robench.reporting.folder import replay_files
from robench.runner import stored_agents
from robench.specs.card import zoo_folders
from robench.specs.faults import load_either
from robench.specs.manifest import MANIFEST, REPLAY
from robench.specs.suite import DEFAULT_SUITE, load_suite
from robench.storage import files, records

WITHOUT_REPLAY = ("mujoco-ppo",)  # whose prepared attacks take 5 MB
ZOO_TASKS = {folder.parent.name for folder in zoo_folders().values()}
WITH_AGENTS = [task for task in load_suite("mujoco-linf").tasks if task.env in ZOO_TASKS]
ATARI_PART = "--eps 0.1/255 --eps 1/255 --eps 5/255 --attack pgd --attack search"  # the whole suite takes hours
# The options of `robench run`. A board may merge several runs.
BOARDS = {
    "mujoco-linf": ["--suite mujoco-linf"],
    "mujoco-faults": [f"--suite mujoco-faults --env {task.env}" for task in WITH_AGENTS],
    "mujoco-ppo": [f"--suite mujoco-ppo --env {task.env}" for task in load_suite("mujoco-ppo").tasks],
    "classic-linf": ["--suite classic-linf"],
    "atari-linf": [f"--suite atari-linf --env {game}NoFrameskip-v4 {ATARI_PART}" for game in ("Pong", "Freeway")],
    "mujoco-poison": ["--suite mujoco-poison --budget full"],
}


def require_made_by(words: str, run: Path) -> None:
    """Refuse a finished run whose suite, budget, episodes or seed are not those of the board's command."""
    given = dict(zip(words.split(), words.split()[1:], strict=False))
    suite, budget = given.get("--suite", DEFAULT_SUITE), given.get("--budget", "standard")
    settings = records.load_manifest(run).protocol
    matches = (settings.suite, settings.budget_name, settings.seed) == (suite, budget, 0)
    if matches and not settings.poisons:
        matches = settings.budget.episodes == int(given.get("--episodes", load_either(suite).budget(budget).episodes))
    if not matches:
        sys.exit(f"{run} was not made by `robench run {words}`; give the folder of that command")


def main_plots(run: Path) -> list[str]:
    envs = dict.fromkeys(record.task.env for record in records.load_manifest(run).agents)
    return [f"{files.safe_name(env)}.png" for env in envs]


def files_to_keep(run: Path, name: str) -> list[Path]:
    """The files of a whole run that the board `name` keeps, relative to the run's folder."""
    docs = "".join(page.read_text(encoding="utf-8") for page in [*Path().glob("*.md"), *Path("docs").glob("*.md")])
    linked = [plot.name for plot in run.glob("*.png") if f"leaderboards/{name}/{plot.name}" in docs]
    tables = [path.name for path in run.iterdir() if path.suffix in (".csv", ".md")]
    kept = [Path(file) for file in {MANIFEST, *tables, *main_plots(run), *linked}]
    if name not in WITHOUT_REPLAY:
        for stored in replay_files(records.load_manifest(run)) - shipped_by_the_zoo(run):
            kept += [stored / path.name for path in (run / stored).iterdir()] if (run / stored).is_dir() else [stored]
    return kept


def shipped_by_the_zoo(run: Path) -> set[Path]:
    """Those of a run's stored agents and prepared attacks of which the zoo has an equal."""
    agents = records.load_manifest(run).agents
    shipped = {Path(REPLAY, str(record.stored)) for record in agents if stored_agents.in_zoo(record)}
    for original in (path for folder in zoo_folders().values() for path in (folder / SHIPPED).glob("*")):
        copy = run / REPLAY / original.name
        if not copy.exists() or weights.fingerprint(weights.load(copy)) == weights.fingerprint(weights.load(original)):
            shipped.add(Path(REPLAY, original.name))
    return shipped


def readme(name: str, run: Path, commands: list[str]) -> str:
    parts = [
        f"# {name}",
        f"See [the tables](tables.md). For the full report, run `robench report leaderboards/{name} --out report`.",
        "\n".join(f"![Returns on {plot.removesuffix('.png')}]({plot})" for plot in main_plots(run)),
        f"Made by `scripts/publish.py {name}`, which gathers the results of:",
        "\n".join(["```sh", *commands, "```"]),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=BOARDS)
    parser.add_argument("--from", dest="finished", type=Path, nargs="+", metavar="RUN_DIR")
    parser.add_argument("--jobs")
    options = parser.parse_args()
    work, folder = Path("results", "publish", options.name), Path("leaderboards", options.name)
    runs = BOARDS[options.name]
    outs = options.finished or [work / str(index) for index in range(len(runs))]
    if len(outs) != len(runs):
        parser.error(f"{options.name} is made of {len(runs)} run(s), and --from gives {len(outs)}")
    for words, out in zip(runs, outs, strict=True):
        if options.finished:
            require_made_by(words, out)
        else:
            jobs = ["--jobs", options.jobs] if options.jobs else []
            subprocess.run([sys.executable, "-m", "robench", "run", *words.split(), "--out", out, *jobs], check=True)

    commands = [f"robench run {words} --out {(work / str(index)).as_posix()}" for index, words in enumerate(runs)]
    with tempfile.TemporaryDirectory() as scratch:
        whole = robench.report(*outs, out=scratch).folder
        contents = {name: (whole / name).read_bytes() for name in files_to_keep(whole, options.name)}
        contents |= {name: drawing.for_the_screen(png) for name, png in contents.items() if name.suffix == ".png"}
        text = readme(options.name, whole, commands)
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in contents.items():
        files.write(folder / name, content)
    files.write(folder / "README.md", text)


if __name__ == "__main__":
    main()
