"""From an exported file or a module to a policy: rebuilt from robench's own layers, or else as its library runs it."""

import hashlib
import io
import logging
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import Enum
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.jit._fuser import optimized_execution

from robench import envs, zoo
from robench.envs import randomness
from robench.errors import InputError, RobenchError, describe, require_extra
from robench.importers import modules, pairing, pickles
from robench.importers.context import Context
from robench.importers.exported import actions, chains, comparison, roles, segments, torch_modules
from robench.importers.exported.actions import Actions
from robench.importers.exported.own_code import OwnCode, RecurrentOwnCode, own_code_in
from robench.importers.exported.program import Observations, Program, UnplayableError, probe_rows
from robench.importers.exported.tracing import trace
from robench.importers.randomised import with_draws
from robench.importers.scores import with_bit_scores
from robench.importers.trained import Imported, Trained
from robench.nn import networks, weights
from robench.nn.graph import Graph
from robench.nn.recurrent import sequential
from robench.policies import ContinuousPolicy, DiscretePolicy, Policy
from robench.progress import say
from robench.specs.base import read_toml, validate
from robench.specs.choices import Choices
from robench.specs.declaration import Declaration
from robench.storage import files


class Format(Enum):
    ONNX = "ONNX"
    TORCHSCRIPT = "TorchScript"
    EXPORT = "torch.export"


# Programs are opened only under the suffixes that tell a user so.
SUFFIXES = {Format.TORCHSCRIPT: (".pt", ".jit", ".ts", ".torchscript"), Format.EXPORT: (".pt2",)}


def format_of(path: Path) -> Format | None:
    """By the file's content, where that tells."""
    with suppress(zipfile.BadZipFile, OSError), zipfile.ZipFile(path) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
        if "constants.pkl" in names:
            return Format.TORCHSCRIPT
        return Format.EXPORT if names & {"archive_format", "serialized_exported_program.json"} else None
    start = b""
    with suppress(OSError), path.open("rb") as stream:  # whoever opens it next says why that fails
        start = stream.read(3)
    numbers_its_version = start[:1] == b"\x08" and start[2:] in (b"\x12", b"\x3a")  # the first fields of a model
    return Format.ONNX if numbers_its_version or (path.suffix.lower() == ".onnx" and start[:1] != b"\x80") else None


def _spaces(context: Context, origin: str) -> tuple[Observations, gym.Space[Any]]:
    with envs.make(context.task(origin), context.factory) as env:
        seen = Observations(env.observation_space.shape or (), envs.observation_keys(env))
    return seen, env.action_space


def needs_tracing(module: object, context: Context, origin: str) -> bool:
    """Whether `module` is scripted or exported, has memory, or takes anything but a batch of flat observations."""
    if not isinstance(module, nn.Module) or isinstance(module, Policy):
        return False
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        return torch_modules.needs_tracing(module, *_spaces(context, origin))


def agent_of(source: Any, context: Context, origin: str, name: str) -> zoo.Agent:
    """The agent for a file, a program or a module, on the task of `context`."""
    seen, space = _spaces(context, origin)
    modules.check_action_space(space, context.task(origin), origin)
    declared = _declaration(source, context.declaration)
    policy, program = converted(source, seen, space, declared, origin, context.without_code)
    kind = program.format
    method = "user" if kind == "module" else kind
    agent = pairing.paired(Imported(policy, Trained(source=origin), method, kind), context, origin, name)
    told = agent.card.source | {"reading": program.reading.plain(), "declared": declared.plain()}
    return with_own_code(replace(agent, card=agent.card.model_copy(update={"source": told})))


def with_own_code(agent: zoo.Agent) -> zoo.Agent:
    """Give an agent that acts through its own code its draws, and the keys for that code."""
    net = own_code_in(agent.policy)
    if net is None:
        return agent
    agent = with_draws(agent)
    if isinstance(net.source, nn.Module):
        return modules.fingerprinted(agent, net.source, list(net.source.modules()))
    key = weights.fingerprint(net.state_dict())
    return replace(agent, structure=key, code=key)


def policy_of(source: Any, origin: str, declaration: Declaration | None = None) -> Policy:
    """The policy alone. Its actions are the program's own outputs, since no task limits them."""
    return converted(source, None, None, _declaration(source, declaration), origin, False)[0]


def _declaration_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.toml")


def _declaration(source: Any, given: Declaration | None) -> Declaration:
    """Read the declaration beside a file, and lay the one that was `given` over it."""
    written = Declaration()
    if isinstance(source, Path) and (file := _declaration_file(source)).exists():
        written = validate(Declaration, read_toml(file), file)
    return written.overlaid(given)


def _how_to_declare(source: Any, reading: Declaration) -> str:
    if isinstance(source, Path):
        lines = " and ".join(f"`{line}`" for line in reading.lines())
        return f"write {lines} in {_declaration_file(source)} or after --declare"
    return f"give it as robench.Named(agent, name, declaration={reading.plain()})"


def converted(
    source: Any, seen: Observations | None, space: Actions, declared: Declaration, origin: str, without_code: bool
) -> tuple[Policy, Program]:
    """Make the policy that acts as `source` does on these spaces, and give the program that it was read as."""
    try:
        with _reading(), randomness.kept_global_state():
            randomness.reseed_globals(0)
            program = _program(source, seen, space, declared, origin)
            policy, cause = _rebuilt(program, space, origin)
            if policy is None and program.in_onnxruntime:
                exact = _finished(program._replace(step=program.in_onnxruntime()), space)
                policy = _checked(_chain(_segments(exact), exact), exact, space, origin)
            elif policy is None:
                read = partial(_own_program, seen=seen, space=space, declared=declared, origin=origin)
                policy = _through_own_code(source, space, read, program, origin)
            comparison.check_mask(policy, actions.with_steps(program, space))
            if policy.actions == roles.action_size(space):  # or else the check against the task refuses it
                _check_reading(program, space, not cause, origin)
    except roles.UndeclaredError as error:
        raise InputError(f"{origin}: {error}; {_how_to_declare(source, error.reading)}, {error.where}") from None
    except roles.DeclarationError as error:
        is_written = isinstance(source, Path) and _declaration_file(source).exists()
        place = _declaration_file(source) if is_written else "its declaration"
        raise InputError(f"{origin}: {error}; correct {place}") from None
    except RobenchError:
        raise
    except Exception as error:  # each library has errors of its own
        raise InputError(
            f"{origin}: cannot be played: {_in_words(error):.300}; give the deterministic policy alone, on the task "
            "it was trained on"
        ) from None
    if without_code and isinstance(policy.net, OwnCode):
        raise InputError(
            f"{origin}: cannot be rebuilt, since {cause:.200}, and an agent's folder holds no code; give it as --agent "
            "as it is, or export it to ONNX and import that"
        )
    if cause:
        say(f"note: {origin}: acts through {program.library} and gets no certificate, since {cause:.200}")
    return policy, program


def _in_words(error: Exception) -> str:
    return " ".join((str(error) if type(error) in (ValueError, UnplayableError) else describe(error)).split())


@contextmanager
def _reading() -> Iterator[None]:
    """Keep TorchScript from fusing operators, which could not be recorded, and torch's loaders from warning."""
    logger = logging.getLogger("torch.export")
    before = logger.disabled
    logger.disabled = True
    try:
        with (
            torch.no_grad(),
            warnings.catch_warnings(action="ignore"),
            optimized_execution(False),
            torch.backends.mkldnn.flags(enabled=False),  # which would hide an LSTM in one operator
        ):
            yield
    finally:
        logger.disabled = before


def _program(source: Any, seen: Observations | None, space: Actions, declared: Declaration, origin: str) -> Program:
    if isinstance(source, Path):
        if (kind := format_of(source)) is Format.ONNX:
            require_extra("onnx", f"{source}: an ONNX file")
            from robench.importers.exported import onnx_models

            return onnx_models.read(source, seen, space, declared)
        assert kind is not None
        if source.suffix.lower() not in SUFFIXES[kind]:
            raise InputError(
                f"{source}: holds a {kind.value} program, which its suffix does not say, and opening it runs its code; "
                f"if you trust it, rename it to end in {SUFFIXES[kind][0]}"
            )
        with zipfile.ZipFile(source) as archive:
            pickles.check_unpacked_size(archive, source)
        source = source.read_bytes()
    if isinstance(source, bytes):
        source = _loaded(source)
    module = source.module() if isinstance(source, ExportedProgram) else source
    return torch_modules.read(module, seen, space, declared, origin)


@lru_cache(maxsize=2)
def _loaded(content: bytes) -> Any:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        is_script = any(name.endswith("/constants.pkl") for name in archive.namelist())
    return torch.jit.load(io.BytesIO(content), "cpu") if is_script else torch.export.load(io.BytesIO(content)).module()


def _choices(program: Program, space: Actions) -> Choices | None:
    """Describe the discrete actions. Without a task, those of a program that picks the highest of some scores."""
    if space is not None:
        return envs.choices_of(space)
    output, _, compared = actions.choosing_step(program._replace(step=program.sketch), *_first_step(program))
    return Choices.below(len(compared[-1])) if compared and not output.is_floating_point() else None


def _first_step(program: Program) -> tuple[Tensor, list[Tensor]]:
    return probe_rows(program.observations)[0], program.memory


def _finished(program: Program, space: Actions) -> Program:
    """Make the program that gives continuous actions or scores, whatever form its output has."""
    choices = _choices(program, space)
    program = actions.with_steps(program, space)
    return actions.with_scores(program, choices) if choices else program


def _segments(program: Program) -> list[segments.Segment]:
    return segments.split(trace(program.step, program.observations.shape, program.memory))


def _chain(parts: list[segments.Segment], program: Program) -> nn.Module:
    drawing = [graph for part in parts if (graph := part.graph()).draws]  # probing cannot tell what such a layer is
    net = sequential(*drawing) if drawing else chains.chain_of(parts, program.observations.shape)
    for graph in (layer for layer in net if isinstance(layer, Graph)):
        for constant in filter(torch.is_floating_point, graph.buffers()):
            constant.nan_to_num_(torch.nan)  # stored weights must be finite, and masks hold minus infinity
    networks.output_shape(net, program.observations.shape)
    return net


def _rebuilt(program: Program, space: Actions, origin: str) -> tuple[Policy | None, str]:
    """Rebuild the program from robench's own layers, or else give the cause."""
    finished = _finished(program, space)
    try:
        if choices := _choices(program, space):
            with suppress(ValueError):  # scores that end before the choice can be certified, so they are tried first
                net = _chain(chains.without_choice(_segments(program), choices), program)
                net = with_bit_scores(net, net(comparison.probes(program.observations, net)), choices)
                if net(_first_step(program)[0][None]).shape[1] == choices.size:
                    return _checked(net, program, space, origin), ""
        return _checked(_chain(_segments(finished), program), finished, space, origin), ""
    except (RobenchError, UnplayableError):
        raise
    except Exception as error:  # each library has errors of its own
        return None, _in_words(error)


def _checked(net: nn.Module, program: Program, space: Actions, origin: str) -> Policy:
    """Make the policy, if it acts as the program does."""
    weights.check_finite(dict(net.named_parameters()), origin)
    policy = _policy(net, program, space)
    comparison.compare(policy, program)
    return policy


def _own_program(source: Any, seen: Observations | None, space: Actions, declared: Declaration, origin: str) -> Program:
    with _reading():
        return _finished(_program(source, seen, space, declared, origin), space)


def _through_own_code(
    source: Any, space: Actions, read: Callable[[Any], Program], program: Program, origin: str
) -> Policy:
    if isinstance(source, Path):
        source = source.read_bytes()
    elif isinstance(source, torch.jit.ScriptModule | ExportedProgram):
        stream = io.BytesIO()
        save: Any = torch.export.save if isinstance(source, ExportedProgram) else torch.jit.save
        save(source, stream)
        source = stream.getvalue()
    else:
        source = torch_modules.frozen_copy(source)
    content = hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else None
    key = files.digest(content, program.reading.plain())
    net = RecurrentOwnCode(source, read, key) if program.memory else OwnCode(source, read, key)
    return _checked(net, net.program, space, origin)


def _policy(net: nn.Module, program: Program, space: Actions) -> Policy:
    shape, keys = program.observations
    outputs = net(torch.ones(1, *shape))
    if not outputs.is_floating_point():
        raise ValueError("it gives whole numbers, and robench needs the mean action or a score for each action")
    count = outputs.shape[1]
    policy: Policy
    if choices := _choices(program, space):
        policy = DiscretePolicy(net, shape, choices if choices.size == count else count, stochastic=True)
    elif isinstance(space, gym.spaces.Box) and space.shape == (count,):
        policy = ContinuousPolicy(net, shape, torch.tensor(space.low), torch.tensor(space.high), "clip")
    else:
        policy = ContinuousPolicy(net, shape, torch.full([count], -torch.inf), torch.full([count], torch.inf), "clip")
    policy.observation_keys = keys
    return policy.eval().requires_grad_(False)


def _check_reading(program: Program, space: Actions, is_rebuilt: bool, origin: str) -> None:
    """Refuse a file with two readings. A module's one tensor is its action by definition."""
    try:
        actions.check_reading(program, space, is_rebuilt)
    except roles.UndeclaredError as error:
        if program.format != "module" or program.reading.output in roles.MEANS:
            raise
        say(f"note: {origin}: {error}; what a module gives is sent as it is")
