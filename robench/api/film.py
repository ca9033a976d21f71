"""`replay`: a clean and an attacked episode of a finished run, side by side."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image, ImageDraw, ImageFont

from robench import attacks
from robench.api import cameras
from robench.attacks import Attack, Target
from robench.envs import TaskFactory
from robench.errors import InputError, unknown
from robench.nn import compute
from robench.planning import installation, task_facts
from robench.progress import hidden_deprecations, progress
from robench.reporting import levels
from robench.reporting.text import number
from robench.rollout import Episode, play
from robench.runner import Plan, Subject, Workspace, stored_agents
from robench.runner.execution.workers import Resources
from robench.specs.card import CARD
from robench.specs.faced import COMBINED, RowName
from robench.specs.facts import value_of
from robench.specs.faults import FaultRecord
from robench.specs.manifest import AgentRecord
from robench.storage import earlier, files, films, records, tolerances, witnesses
from robench.storage.files import StrPath
from robench.storage.records import SEARCH, Run
from robench.storage.witnesses import Witness
from robench.studies import selection, stored_run

SIZE = 300  # of each side's picture, in pixels
MIN_SIZE = 100
MAX_SIZE = 2000
FRAME_SECONDS = 0.04  # without a stride a frame lasts about so long, in whole steps,
MAX_FRAMES = 500  # or longer, if there would be more frames than this
LAST_FRAME_SECONDS = 1  # for which a robot's fall stays in view
CLEAN_COLOUR = (110, 150, 220)
ATTACKED_COLOUR = (225, 110, 95)


@compute.one_thread()
@hidden_deprecations()
def replay(
    run: StrPath,
    *,
    agent: str | None = None,
    attack: str | None = None,
    eps: float | str | None = None,
    seed: int | None = None,
    out: StrPath | None = None,
    size: int = SIZE,
    stride: int | None = None,
) -> Path:
    """Film a clean episode beside an attacked one, and return the file's path.

    The film plays in real time. If the length of the task's step is unknown, it has 25 frames a second.

    Args:
        run: The folder of a finished run, or of one robot's margins.
        agent: One of its agents, by name or as `<env>/<name>`, if it has several.
        attack: An attack to play again, or a fault. By default the seed's worst episode is shown, from its witness.
        eps: One of the run's values; by default the largest.
        seed: The episode's seed; by default the first.
        out: The file to write, a `.gif` or an `.mp4`. By default a GIF in the run's folder that replaces no other.
            An MP4 needs the extra `video`.
        size: The longer edge of each episode's picture, in pixels.
        stride: The steps from one frame to the next. By default about 25 frames a second, and at most 500 in all.
    """
    kind = films.GIF if out is None else films.format_of(Path(out))
    if not (isinstance(size, int) and MIN_SIZE <= size <= MAX_SIZE):
        raise InputError(f"--size is {size!r}; give a whole number of pixels from {MIN_SIZE} to {MAX_SIZE}")
    if not (stride is None or (isinstance(stride, int) and stride >= 1)):
        raise InputError(f"--stride is {stride!r}; give a whole number of steps, 1 or more")
    if out is not None:
        files.require_ours(Path(out), kind.signature)
    found = records.load(tolerances.run_in(Path(run)))
    record = selection.agent_of(found, agent)
    stored_run.check_stored_task(found.folder, record)
    stored_run.check_stored_threat(found.folder, record)
    folder = stored_agents.locate(found.folder, record)
    if folder is None or not (folder / CARD).is_file() or not record.cells:
        raise InputError(f"{run}: holds no attacked agent {record.label} that robench can rebuild; choose another")
    seed = selection.seed_of(found, seed)
    if record.faults:
        cells = selection.fault_cells(record, attack, eps)
        attack, level = min(cells, key=lambda cell: found.returns(record, cell[0], cell[1], [seed]))
    else:
        level = selection.eps_of(record, eps)
    if attack not in (None, COMBINED, *record.played):
        raise unknown("attack", attack, record.played)
    if level in (record.added_eps or ()):
        if attack not in (None, COMBINED, SEARCH):
            raise InputError(f"{attack} was not played at eps {level:g}, which was added to the grid; drop --attack")
        attack = SEARCH
    if not record.task.robot:  # a machine that cannot render is told so at once
        with cameras.rendering(TaskFactory(record.task), size) as camera:
            camera.env.reset(seed=seed)
            camera.picture()

    rebuilt = stored_run.rebuilt_agent(found, record, None, None)
    plan = Plan(Subject(rebuilt), record, {}, Workspace(found.manifest.protocol, found.folder, Resources()))
    attacked = _attacked(found, record, plan, attack, Episode(seed, level))
    content = _film(plan, attacked, seed, kind, size, stride)
    path = Path(out or earlier.free_name(found.folder / f"{files.safe_name(record.label)}.gif", content))
    files.write(path, content)
    return path


def of_fall(plan: Plan, fault: FaultRecord, witness: Witness) -> bytes:
    """Make a GIF of a witness under a fault, beside its seed's clean episode."""
    return _film(plan, _faulted(plan, fault, witness), witness.seed, films.GIF, SIZE, None)


class _Side(NamedTuple):
    title: str
    actions: Sequence[Any]
    make_env: TaskFactory
    kicks: Sequence[Any] = ()


def _film(plan: Plan, attacked: _Side, seed: int, kind: films.Format, size: int, stride: int | None) -> bytes:
    """Film both sides in step. A robot is shown until just after its fall."""
    clean = _played("clean", plan.target, Episode(seed), None)
    is_robot = plan.agent.card.task.robot is not None
    if is_robot:
        clean = clean._replace(actions=clean.actions[: len(attacked.actions)])
    steps = max(len(clean.actions), len(attacked.actions))
    step_seconds = value_of(task_facts.step_seconds(plan.agent, plan.threat))
    stride = stride or max(1, round(FRAME_SECONDS / (step_seconds or FRAME_SECONDS)), math.ceil(steps / MAX_FRAMES))
    seconds = stride * step_seconds if step_seconds else FRAME_SECONDS
    if seconds < kind.shortest - 1e-9:
        least = math.ceil(kind.shortest * stride / seconds - 1e-9)
        raise InputError(
            f"--stride {stride} gives frames of {1000 * seconds:g} ms, which a GIF cannot show in real time; "
            f"give {least} or more, or an --out that ends in .mp4"
        )
    count = math.ceil(steps / stride) + 1
    lingering = round(LAST_FRAME_SECONDS / seconds) if is_robot else 0

    def camera(side: _Side, colour: tuple[int, int, int]) -> AbstractContextManager[cameras.Camera]:
        return cameras.sketching(side.make_env, size, colour) if is_robot else cameras.rendering(side.make_env, size)

    def pictures() -> Iterator[Image.Image]:
        with (
            camera(clean, CLEAN_COLOUR) as left,
            camera(attacked, ATTACKED_COLOUR) as right,
            progress("filming", count) as report,
        ):
            halves = _half(clean, left, seed, stride, step_seconds), _half(attacked, right, seed, stride, step_seconds)
            for index in range(count + lingering):
                yield _side_by_side(*map(next, halves))
                report(min(index + 1, count), "")

    return kind.encode(pictures(), seconds)


def _played(name: str, target: Target, episode: Episode, attack: Attack | None) -> _Side:
    actions: list[Any] = []
    (outcome,) = play(
        target.policy,
        target.agent.make_env,
        [episode],
        (attack, target.threat) if attack else None,
        target.stochastic,
        record=lambda step: actions.append(step.actions.numpy()[0]),
    )
    return _Side(f"{name}: return {number(outcome.total_reward)}", actions, target.agent.make_env)


def _attacked(run: Run, record: AgentRecord, plan: Plan, attack: str | None, episode: Episode) -> _Side:
    """A run without witnesses plays its worst attack again. The search cannot be, since it needs all the others."""
    if attack is not None and attack in record.faults:
        witness = witnesses.read(run.folder, record, episode.eps, episode.seed, attack)
        return _faulted(plan, record.faults[attack], witness)
    name = run.worst_attack(record, episode.eps) if attack in (None, COMBINED) else attack
    assert name is not None
    kind = attacks.find(name)
    if issubclass(kind, attacks.Search) or (name != attack and record.witnesses):
        witness = witnesses.read(run.folder, record, episode.eps, episode.seed)
        title = f"worst case, eps {episode.eps:.4g}: return {number(witness.total)}"
        return _Side(title, list(witness.actions), plan.agent.make_env)
    target = plan.target
    if RowName.parse(name).included and target.budget.includes:
        target = replace(target, budget=target.budget.includes)
    prepared = stored_agents.prepared(run.folder, record)
    return _played(f"{name}, eps {episode.eps:.4g}", target, episode, kind(target, prepared.get(name, {})))


def _faulted(plan: Plan, fault: FaultRecord, witness: Witness) -> _Side:
    assert witness.fault is not None
    faults = installation.install(plan.agent, plan.threat, fault, plan.own_faults)
    make_env = faults.at(witness.fault.level, witness.fault.variant).configure(plan.agent.make_env)
    title = f"{fault.meaning}, {levels.amount(fault, witness.eps)}: return {number(witness.total)}"
    return _Side(title.replace("×", "x"), list(witness.actions), make_env, list(witness.fault.kicks))


def _half(
    side: _Side, camera: cameras.Camera, seed: int, stride: int, step_seconds: float | None
) -> Iterator[Image.Image]:
    """Take the side's actions, and yield a picture every `stride` steps. Then yield the last one for ever."""

    def picture(step: int) -> Image.Image:
        clock = f", {step * step_seconds:.2f} s" if step_seconds else ""
        return _captioned(camera.picture(), f"{side.title}\nstep {step}{clock}")

    camera.env.reset(seed=seed)
    for step, action in enumerate(side.actions):
        if step % stride == 0:
            yield picture(step)
        if side.kicks and side.kicks[step].any():
            core: Any = camera.env.unwrapped
            core.data.qvel += side.kicks[step]
        camera.env.step(action)
    yield from repeat(picture(len(side.actions)))


def _captioned(picture: Image.Image, words: str) -> Image.Image:
    """Put two lines above a picture. The width and height become even, as an MP4 needs."""
    side = 2 * math.ceil(max(picture.size) / 2)
    letter = round(side / 25)
    top = round(2.8 * letter)
    image = Image.new("RGB", (side, 2 * math.ceil((top + picture.height) / 2)), "white")
    image.paste(picture, (0, top))
    font = ImageFont.load_default(letter)
    ImageDraw.Draw(image).text((letter / 3, letter / 8), words, "black", font, spacing=letter / 4)
    return image


def _side_by_side(left: Image.Image, right: Image.Image) -> Image.Image:
    image = Image.new("RGB", (left.width + right.width, left.height))
    image.paste(left)
    image.paste(right, (left.width, 0))
    return image
