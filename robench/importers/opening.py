"""From whatever a user calls an agent to an `Agent`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from robench import envs, plugins, zoo
from robench.errors import InputError, describe
from robench.importers import modules, pickles, ppo_checkpoints, rl_zoo, sa_ddpg, sb3
from robench.nn import weights
from robench.policies import Policy
from robench.progress import warn
from robench.specs.base import validate
from robench.specs.card import CARD, Card
from robench.specs.task import Task
from robench.storage import files
from robench.storage.files import StrPath

AgentLike = StrPath | nn.Module | zoo.Agent
EnvLike = str | Callable[..., envs.Env]


@dataclass(frozen=True)
class Context:
    """What a checkpoint does not say of itself: its task, and the files that belong to it."""

    env: EnvLike | None = None
    env_args: Mapping[str, Any] = field(default_factory=dict)
    config: StrPath | None = None
    vecnormalize: StrPath | None = None

    @property
    def factory(self) -> envs.EnvFactory | None:
        return None if isinstance(self.env, str) else self.env

    def task(self, origin: object) -> Task:
        if self.env is None:
            raise InputError(
                f"{origin}: does not name its task; give one --env, a Gymnasium id or package.module:factory"
            )
        return validate(Task, {"env": env_name(self.env), "args": self.env_args}, "--env")


def env_name(env: EnvLike) -> str:
    """An id as it is, and a function as `module:name`."""
    if isinstance(env, str):
        return env
    if not callable(env):
        raise InputError(f"env is a {type(env).__name__}; give a Gymnasium id, or a function that makes the task")
    inner = getattr(env, "func", env)
    return f"{getattr(inner, '__module__', '')}:{getattr(inner, '__name__', type(inner).__name__)}"


def names_its_task(source: AgentLike) -> bool:
    return isinstance(source, zoo.Agent) or (
        not isinstance(source, nn.Module) and zoo.locate(_text(source)) is not None
    )


def _is_module(source: AgentLike) -> bool:
    return isinstance(source, nn.Module) or (plugins.is_reference(text := _text(source)) and not Path(text).exists())


def contexts(
    sources: Sequence[AgentLike], common: Context, configs: Sequence[StrPath], statistics: Sequence[StrPath]
) -> list[Context]:
    """A context for each agent. The files go to the checkpoints among them, in order."""
    found = [common] * len(sources)
    places = [index for index, source in enumerate(sources) if not (names_its_task(source) or _is_module(source))]
    for option, given in (("config", configs), ("vecnormalize", statistics)):
        if given and len(given) != len(places):
            fix = "give it once for each, in their order" if places else "leave it out, or give a checkpoint as --agent"
            raise InputError(
                f"--{option} is given {len(given)} time(s) for {len(places)} checkpoint(s), and a robench agent or "
                f"a module holds its own normaliser; {fix}"
            )
    for order, index in enumerate(places):
        found[index] = replace(
            common, config=configs[order] if configs else None, vecnormalize=statistics[order] if statistics else None
        )
    return found


def _text(source: object) -> str:
    if not isinstance(source, str | Path) and not hasattr(source, "__fspath__"):
        hint = "the path of its saved zip" if hasattr(source, "predict") else "a path, a zoo name or a torch.nn.Module"
        raise InputError(f"a {type(source).__name__} is no agent; give {hint}")
    return str(source if isinstance(source, str) else Path(source))


def open_agent(source: AgentLike, context: Context) -> zoo.Agent:
    """The agent, checked against its task. A stored agent keeps its own task unless `context` names another."""
    agent = _open(source, context)
    agent.check_fits_task()
    return agent


def _open(source: AgentLike, context: Context) -> zoo.Agent:
    if isinstance(source, zoo.Agent):
        return _on_task(source, context)
    if isinstance(source, nn.Module):
        name = type(source).__name__
        return modules.read(source, context.task(name), name, name, context.factory)
    text = _text(source)
    if folder := zoo.locate(text):
        return _on_task(zoo.load(folder), context)
    if _is_module(text):
        return modules.read(_built(text), context.task(text), text.partition(":")[2], text, context.factory)
    path = _checkpoint(text)
    config, statistics = (Path(p) if p else None for p in (context.config, context.vecnormalize))
    if sb3.is_model(path):
        return sb3.Model(path, config, statistics).agent(context.task(path), path.stem, context.factory)
    if statistics:
        raise InputError(f"{path}: is no Stable-Baselines3 zip, so --vecnormalize does not apply; leave it out")
    if ppo_checkpoints.is_checkpoint(content := pickles.checkpoint(files.read_bytes(path, weights.MAX_BYTES), path)):
        policy = ppo_checkpoints.read_policy(content, path)
        card = Card(
            name=path.stem,
            method=ppo_checkpoints.method_of(path, policy),
            task=context.task(path),
            policy=zoo.architecture(policy),
            source={"format": "sa-ppo", "file": path.name},
        )
        return zoo.Agent(card, policy, str(path), env_factory=context.factory)
    return replace(sa_ddpg.read(path, context.task(path), path.stem, config), env_factory=context.factory)


def _on_task(agent: zoo.Agent, context: Context) -> zoo.Agent:
    own = agent.card.task
    name = own.env if context.env is None else env_name(context.env)
    args = {**(own.args if name == own.env else {}), **context.env_args}
    task = validate(Task, own.model_dump() | {"env": name, "args": args}, "--env")
    factory = agent.env_factory if context.env is None else context.factory
    moved = replace(agent, card=agent.card.model_copy(update={"task": task}), env_factory=factory)
    if name != own.env and factory is None:
        moved.check_fits_task()
        warn(f"{agent.origin}: its card names {own.env}, and it is put on {name}")
    return moved


def _built(reference: str) -> object:
    found = plugins.resolve(reference)
    try:
        return found if isinstance(found, nn.Module) else found()
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{reference} failed ({describe(error):.200}); it must take no arguments, and return a torch module"
        ) from error


def _checkpoint(text: str) -> Path:
    path = Path(text)
    if not path.exists() and Path(f"{text}.zip").is_file():  # as Stable-Baselines3's own load allows
        path = Path(f"{text}.zip")
    if not path.exists():
        raise InputError(f"unknown agent {text!r}: no such file or folder; `robench list agents` gives the zoo's names")
    if path.is_dir():
        if (model := rl_zoo.model_in(path)) is None:
            raise InputError(f"{path}: a folder with no {CARD}; give an agent's folder, or the checkpoint file itself")
        path = model
    weights.check_plausible(path)
    return path


def open_policy(source: StrPath, vecnormalize: StrPath | None) -> Policy:
    """The policy alone, which needs no task."""
    if folder := zoo.locate(text := _text(source)):
        if vecnormalize:
            raise InputError(f"{text}: is a robench agent, which holds its own normaliser; leave out vecnormalize")
        return zoo.load(folder).policy
    if sb3.is_model(path := _checkpoint(text)):
        return sb3.Model(path, statistics=Path(vecnormalize) if vecnormalize else None).policy
    if vecnormalize:
        raise InputError(f"{path}: is no Stable-Baselines3 zip, so vecnormalize does not apply; leave it out")
    if ppo_checkpoints.is_checkpoint(content := pickles.checkpoint(files.read_bytes(path, weights.MAX_BYTES), path)):
        return ppo_checkpoints.read_policy(content, path)
    return sa_ddpg.read_policy(path).eval().requires_grad_(False)
