"""Import paths of earlier releases. Each gives the module that now does that job, so that users' programs run on."""

import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "api.challenge": "api.rerun_baseline",
    "attacks.adversary": "attacks.learned.adversary",
    "attacks.battery": "attacks.learned.learned_attacks",
    "attacks.beam": "attacks.search.beam",
    "attacks.critic": "attacks.gradient.critic",
    "attacks.director_search": "attacks.learned.director_search",
    "attacks.director_training": "attacks.learned.director_training",
    "attacks.divergence": "attacks.gradient.divergence",
    "attacks.guides": "attacks.learned.learner",
    "attacks.lookahead": "attacks.search.lookahead",
    "attacks.pullbacks": "attacks.gradient.pullbacks",
    "attacks.pushing": "attacks.gradient.pushing",
    "attacks.sarsa_critics": "attacks.sarsa.critics",
    "attacks.secants": "attacks.gradient.finite_differences",
    "attacks.steering": "attacks.gradient.steering",
    "certificates.figures": "certificates.action_metrics",
    "codeprint": "storage.code_fingerprint",
    "compute": "nn.compute",
    "convolution": "nn.convolution",
    "csvfile": "storage.csvfile",
    "envs.direct": "envs.fast_mujoco",
    "envs.stock": "envs.builtin",
    "files": "storage.files",
    "networks": "nn.networks",
    "records": "storage.records",
    "runner.cluster": "runner.execution.cluster",
    "runner.exposure": "runner.threat_settings",
    "runner.jobs": "runner.execution.jobs",
    "runner.replay": "runner.stored_agents",
    "runner.schedule": "runner.execution.schedule",
    "runner.tasks": "runner.task_identity",
    "runner.work": "runner.playing",
    "runner.workers": "runner.execution.workers",
    "training.advantages": "learning.advantages",
    "training.collect": "learning.collect",
    "training.ddpg_losses": "training.ddpg.losses",
    "training.ddpg_update": "training.ddpg.update",
    "training.distributions": "learning.distributions",
    "training.dqn_losses": "training.dqn.losses",
    "training.dqn_networks": "training.dqn.networks",
    "training.dqn_update": "training.dqn.update",
    "training.flat": "nn.flat",
    "training.frames": "learning.frame_buffer",
    "training.natural": "nn.natural",
    "training.poison": "training.trpo.poison",
    "training.replay": "learning.replay_buffer",
    "training.sever": "training.trpo.sever",
    "training.trpo_update": "training.trpo.update",
    "weights": "nn.weights",
}


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It answers only for the names in `MOVED`, and only after every other finder has passed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        known = name.startswith("robench.") and name.removeprefix("robench.") in MOVED
        return importlib.util.spec_from_loader(name, self) if known else None

    def exec_module(self, module: ModuleType) -> None:
        new_name = MOVED[module.__name__.removeprefix("robench.")]
        sys.modules[module.__name__] = importlib.import_module(f"robench.{new_name}")


def keep_old_paths() -> None:
    sys.meta_path.append(_OldPaths())
