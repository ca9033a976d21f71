"""Make a folder of `leaderboards/`, with a README that gives its commands. Run it again to resume.

    python scripts/publish.py NAME
    python scripts/publish.py NAME --from RUN_DIR...
    python scripts/publish.py released-sa-ddpg --release RELEASE --reference REFERENCE.csv

With --from, the runs are not made, but taken from the folders that the board's commands wrote earlier. A board keeps
its CSV files, run.json, the Markdown, each task's main plot and any other that the docs link to. Of its weights and
prepared attacks it keeps those that the zoo does not ship, so it can serve as a baseline. It keeps no witnesses.

RELEASE is the folder of the SA-MDP paper's code. The CSV has that paper's Table 6, in the columns env, family, eps,
attack and paper_mean.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
from release import imported

import robench
from robench.nn import weights
from robench.planning.threat_settings import SHIPPED
from robench.reporting import drawing
from robench.reporting.folder import replay_files
from robench.reporting.text import markdown_table, number
from robench.runner import stored_agents
from robench.specs.card import zoo_folders
from robench.specs.faced import COMBINED
from robench.specs.faults import load_either
from robench.specs.manifest import MANIFEST, REPLAY
from robench.specs.suite import DEFAULT_SUITE, load_suite
from robench.storage import files, records
from robench.storage.records import BEST_PUBLISHED, CLEAN

RELEASED = "released-sa-ddpg"
WITHOUT_REPLAY = (RELEASED, "mujoco-ppo")  # weights that are not ours to ship, and 5 MB of prepared attacks
POISON = "--suite mujoco-poison --budget full"
SCREENED = "--suite mujoco-poison --budget screened"
ZOO_TASKS = {folder.parent.name for folder in zoo_folders().values()}
WITH_AGENTS = [task for task in load_suite("mujoco-linf").tasks if task.env in ZOO_TASKS]
# The options of `robench run`. Eps differs by task, so a board at the published eps merges one run for each.
BOARDS = {
    "mujoco-linf": ["--suite mujoco-linf"],
    "mujoco-linf-full": [f"--budget full --episodes 10 --env {task.env} --eps {task.eps}" for task in WITH_AGENTS],
    "mujoco-faults": [f"--suite mujoco-faults --env {task.env}" for task in WITH_AGENTS],
    "mujoco-ppo": [f"--suite mujoco-ppo --env {task.env}" for task in load_suite("mujoco-ppo").tasks],
    "mujoco-l2": ["--suite mujoco-l2"],
    "classic-linf": ["--suite classic-linf"],
    "atari-linf": ["--suite atari-linf --attack random --attack critic --attack pgd --attack margin"],
    "atari-linf-pgd50": [
        "--suite atari-linf --budget paper --episodes 3 --eps 1/255 --attack pgd "
        "--agent PongNoFrameskip-v4/convex --agent FreewayNoFrameskip-v4/convex"
    ],
    "mujoco-poison": [POISON],
    "mujoco-poison-screened": [f"{SCREENED} --attack flip-scattered"],
    "mujoco-poison-screened-kinds": [
        f"{SCREENED} --env Hopper-v5 --agent trpo-screened --attack flip --attack random --attack flip-episodes "
        "--attack flip-scattered --attack flip-adaptive --attack evasive --attack consistent --attack flatten"
    ],
    "mujoco-poison-kinds": [
        f"{POISON} --env Hopper-v5 --eps 0.01 --attack random --attack flip-episodes --attack flip-scattered "
        "--attack flip-adaptive"
    ],
}


def released_runs(release: Path, reference: pd.DataFrame, work: Path) -> list[str]:
    return [
        f"--budget full --episodes 10 --own-critics --eps {eps} "
        + " ".join(f"--agent {imported(release, env, family, work)}" for family in rows.family.unique())
        for (env, eps), rows in reference.groupby(["env", "eps"])
    ]


def beside_the_paper(board: pd.DataFrame, reference: pd.DataFrame) -> str:
    rows = [["Task", "Agent", "Clean", "Five attacks", "Worst case", "The paper's clean", "Its worst"]]
    ours = theirs = 0.0
    for (env, family), paper in reference.groupby(["env", "family"]):
        own = board[(board.env == f"{env}-v4") & (board.agent == family)].set_index("attack")
        clean, five = own["mean"][CLEAN], own["mean"][BEST_PUBLISHED]
        worst, published = own.loc[COMBINED], paper.set_index("attack").paper_mean
        interval = f"{number(worst['mean'])} [{number(worst.ci_low)}, {number(worst.ci_high)}]"
        rows.append(
            [env, family, *map(number, (clean, five)), interval, *map(number, (published["none"], published.min()))]
        )
        if env in ("Hopper", "Walker2d", "Ant"):
            ours, theirs = ours + max(0, worst["mean"]), theirs + max(0, published.min())
    return (
        "The paper's figures are from Table 6 of Zhang, Chen et al. (NeurIPS 2020), on the v2 tasks; ours are on v4. "
        "The agents' weights are not ours to ship, so this folder has no `replay/`.\n\n"
        f"{markdown_table(rows)}\n\n"
        f"Floored at 0, the worst cases on Hopper, Walker2d and Ant sum to {ours:.0f}, and the paper's to {theirs:.0f}."
    )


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


def readme(name: str, run: Path, commands: list[str], remarks: list[str]) -> str:
    parts = [
        f"# {name}",
        f"See [the tables](tables.md). For the full report, run `robench report leaderboards/{name} --out report`.",
        *remarks,
        "\n".join(f"![Returns on {plot.removesuffix('.png')}]({plot})" for plot in main_plots(run)),
        f"Made by `scripts/publish.py {name}`, which gathers the results of:",
        "\n".join(["```sh", *commands, "```"]),
    ]
    return "\n\n".join(parts) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=[*BOARDS, RELEASED])
    parser.add_argument("--from", dest="finished", type=Path, nargs="+", metavar="RUN_DIR")
    parser.add_argument("--release", type=Path)
    parser.add_argument("--reference", type=pd.read_csv)
    parser.add_argument("--jobs")
    options = parser.parse_args()
    work, folder = Path("results", "publish", options.name), Path("leaderboards", options.name)
    runs = BOARDS.get(options.name) or released_runs(options.release, options.reference, work)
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
        board = robench.report(*outs, out=(whole := Path(scratch))).leaderboard
        remarks = [beside_the_paper(board, options.reference)] if options.name == RELEASED else []
        contents = {name: (whole / name).read_bytes() for name in files_to_keep(whole, options.name)}
        contents |= {name: drawing.for_the_screen(png) for name, png in contents.items() if name.suffix == ".png"}
        text = readme(options.name, whole, commands, remarks)
    shutil.rmtree(folder, ignore_errors=True)
    for name, content in contents.items():
        files.write(folder / name, content)
    files.write(folder / "README.md", text)


if __name__ == "__main__":
    main()
