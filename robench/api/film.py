"""`replay`: a clean and an attacked episode of a finished run, side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from robench import attacks, envs, zoo
from robench.api import setup
from robench.errors import InputError, RunError, describe, unknown
from robench.nn import compute
from robench.reporting.text import number
from robench.rollout import Episode, play
from robench.runner import Plan, Workspace
from robench.runner import stored_agents as stored
from robench.runner.execution.workers import Resources
from robench.specs.card import CARD
from robench.specs.manifest import REPLAY
from robench.specs.task import Task
from robench.storage import files, records
from robench.storage.files import StrPath

MAX_FRAMES, SIDE, CAPTION = 250, 300, 16  # the last two in pixels
FRAME_MILLISECONDS = 50


@compute.one_thread()
def replay(
    run: StrPath,
    *,
    agent: str | None = None,
    attack: str | None = None,
    eps: float | str | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
) -> Path:
    """Write an animated GIF, by default of the run's only agent under its worst attack at its largest eps."""
    found = records.load(Path(run))
    protocol, entries = found.manifest.protocol, found.manifest.agents
    if len(named := [entry for entry in entries if agent in (None, entry.agent, entry.label)]) != 1:
        raise InputError(f"{run}: give --agent, one of: {', '.join(entry.label for entry in entries)}")
    entry, folder = named[0], found.folder / REPLAY / (named[0].stored or "")
    if not (folder / CARD).is_file() or not (entry.eps and entry.played):
        raise InputError(f"{run}: holds no attacked agent {entry.label} that robench can rebuild; choose another")
    (size,) = setup.eps_of([max(entry.eps) if eps is None else eps])
    if (size := next((own for own in entry.eps if abs(own - size) <= 1e-3 * own), 0)) == 0:
        raise unknown("eps", eps, map(str, entry.eps))
    if (name := attack or found.worst_attack(entry, size)) not in entry.played:
        raise unknown("attack", name, entry.played)
    seed = protocol.seed if seed is None else seed
    if seed not in protocol.seeds:
        raise InputError(f"{run} has no episode of seed {seed}; give one from {protocol.seed} to {protocol.seeds[-1]}")

    target = Plan(zoo.load(folder), entry, {}, Workspace(protocol, found.folder, Resources())).target
    _frames(entry.task, seed, [], 1)  # a machine that cannot render is told so at once
    attacker = attacks.find(name)(target, stored.prepared(found.folder, entry).get(name, {})), target.threat
    sides = []
    for title, threat in (("clean", None), (f"{name}, eps {size:.4g}", attacker)):
        actions: list[Any] = []
        (outcome,) = play(
            target.policy, target.agent.make_env, [Episode(seed, size)], threat, target.stochastic,
            lambda _, chosen, __, kept=actions: kept.append(chosen.numpy()[0]),  # type: ignore[misc]
        )  # fmt: skip
        sides.append((f"{title}: return {number(outcome.total_reward)}", actions))
    every = -(-max(len(actions) for _, actions in sides) // MAX_FRAMES)
    path = found.folder / f"{files.safe_name(entry.label)}.gif" if out is None else Path(out)
    _write(path, [(title, _frames(entry.task, seed, actions, every)) for title, actions in sides])
    return path


def _frames(task: Task, seed: int, actions: Sequence[Any], every: int) -> list[Image.Image]:
    def frame(env: Any) -> Image.Image:
        image = Image.fromarray(env.render())
        image.thumbnail((SIDE, SIDE))
        return image

    try:
        with envs.make(task.model_copy(update={"args": task.args | {"render_mode": "rgb_array"}})) as env:
            env.reset(seed=seed)
            frames = [frame(env)]
            for step, action in enumerate(actions, start=1):
                env.step(action)
                frames += [frame(env)] if step % every == 0 or step == len(actions) else []
    except Exception as error:
        raise RunError(
            f"cannot render {task.env} ({describe(error):.160}); MuJoCo needs OpenGL (without a display, set "
            "MUJOCO_GL to egl or osmesa), and the classic tasks need pygame"
        ) from None
    return frames


def _write(path: Path, sides: Sequence[tuple[str, Sequence[Image.Image]]]) -> None:
    """The episode that ends first stays on its last frame."""
    film = []
    for index in range(max(len(frames) for _, frames in sides)):
        film.append(image := Image.new("RGB", (2 * SIDE, sides[0][1][0].height + CAPTION), "white"))
        for left, (title, frames) in zip((0, SIDE), sides, strict=True):
            image.paste(frames[min(index, len(frames) - 1)], (left, CAPTION))
            ImageDraw.Draw(image).text((left + 4, 2), title, "black")
    with files.atomic(path) as stream:
        film[0].save(stream, "GIF", save_all=True, append_images=film[1:], duration=FRAME_MILLISECONDS, loop=0)
