"""The jobs that prepare an attack: what it learns before its first episode."""

import math
from functools import partial
from typing import NamedTuple

import torch

from robench.attacks import Attack, Stage, Target
from robench.attacks.base import COST
from robench.nn import weights
from robench.nn.weights import Tensors
from robench.runner import devices
from robench.runner.execution.jobs import Chain, Job
from robench.runner.plan import Plan
from robench.runner.threat_settings import SHIPPED
from robench.specs.manifest import REPLAY
from robench.storage import code_fingerprint, files


class Preparation(NamedTuple):
    tensors: Tensors
    files: tuple[str, ...]  # in the run's replay folder

    @property
    def costs(self) -> dict[str, int]:
        """The simulator steps of each stage."""
        counted = {name: steps for name, steps in sorted(self.tensors.items()) if name.startswith(COST)}
        return {name.removeprefix(COST): int(steps) for name, steps in counted.items()}


def prepare(plan: Plan, kind: type[Attack]) -> Chain[Preparation]:
    done, stages = Preparation({}, ()), kind.stages(plan.target)
    groups = [stages] if all(stage.independent for stage in stages) else [[stage] for stage in stages]
    for group in groups:
        jobs, tensors = [_job(plan, kind, stage, done) for stage in group], done.tensors
        for added in (yield jobs):
            tensors = tensors | added
        done = Preparation(tensors, (*done.files, *(job.file.name for job in jobs)))
    return done


def _job(plan: Plan, kind: type[Attack], stage: Stage, earlier: Preparation) -> Job:
    """Its key holds no package version, so that the zoo's preparations stay valid. Another device's are kept apart."""
    device = plan.workspace.resources.device
    code = code_fingerprint.of_code(getattr(stage.run, "func", stage.run), kind)
    inputs = [weights.fingerprint(earlier.tensors), stage.settings, code, *([] if devices.is_cpu(device) else [device])]
    name = f"{files.safe_name(stage.name)}-{files.digest(plan.identity, earlier.files, inputs)}.safetensors"
    return Job(
        f"{'/'.join(plan.names)}, preparing {stage.name}",
        partial(_run_stage, plan.target, device, stage, earlier.tensors),
        plan.workspace.folder / REPLAY / name,
        priority=math.inf,
        cache_dirs=[*plan.cache_dirs, *([plan.agent.folder / SHIPPED] if plan.agent.folder else [])],
        cache=files.cache_folder(),
        cost=2 * plan.target.budget.battery.steps * plan.pace.step,
    )


def _run_stage(target: Target, device: str, stage: Stage, earlier: Tensors) -> Tensors:
    target, meter = devices.ready(target, device)
    added = stage.run(target, earlier)
    uncounted = meter.steps - sum(int(steps) for name, steps in added.items() if name.startswith(COST))
    return added | ({COST + stage.name: torch.tensor(uncounted)} if uncounted > 0 else {})
