"""Import paths and names of earlier releases. Each gives what now does that job, so that users' programs run on."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# An old module's path, and its new one.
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

# For a module of today: the names that it had, under the modules that have them now. `old=new` was also renamed.
MOVED_NAMES = {
    "api.rerun_baseline": {"api.rerun_baseline": "challenge=rerun_baseline"},
    "attacks.gradient.finite_differences": {"attacks.gradient.finite_differences": "Secants=FiniteDifferences"},
    "attacks.gradient.pullbacks": {"attacks.gradient.pullbacks": "is_plain=is_flat_network"},
    "attacks.learned.learned_attacks": {"attacks.learned.learned_attacks": "Raced=LearnedAttack"},
    "attacks.learned.learner": {
        "attacks.learned.stored_networks": "CLIP Network network=load_network stored=store_network"
    },
    "attacks.sarsa": {"attacks.sarsa.attack": "Candidate MAX_INPUTS METHOD_VERSION most_harmful"},
    "certificates": {
        "certificates.actions": "CHUNK_INPUTS",
        "certificates.action_metrics": "Certifier attained",
    },
    "envs": {"envs.builtin": "is_stock=is_builtin", "envs.wrappers": "wrap"},
    "envs.builtin": {"envs.builtin": "is_stock=is_builtin"},
    "envs.fast_mujoco": {
        "envs.fast_mujoco": "Direct=FastMujoco",
        "envs.mujoco_rules": "Ant TASKS Gliding=NonTerminating",
    },
    "envs.snapshots": {"envs.snapshots": "obstacle=why_not_restorable"},
    "nn.compute": {"nn.products": "is_large linear", "nn.allocator": "release_freed_memory"},
    "policies": {"policies.inspection": "is_stock=is_unmodified"},
    "reporting.folder": {"reporting.merging": "merge"},
    "runner": {"runner.measuring": "AUDIT CERTIFICATES CERTIFIED_RETURN", "runner.execution.workers": "Resources"},
    "runner.plan": {
        "runner.playing": "BATCH_EPISODES BATCH_INPUTS HUGE_EPISODES HUGE_EPS Played",
        "runner.certifying": "CERTIFIED_EPISODES",
    },
    "runner.playing": {"certificates.states": "CONSTANT", "runner.certifying": "SAMPLED"},
    "runner.threat_settings": {"runner.threat_settings": "exposures=for_agents"},
    "specs.manifest": {"specs.manifest": "Entry=AgentRecord Exposure=ThreatSettings Protocol=RunSettings"},
    "training.dqn": {"training.dqn.trainer": "NORMALISING_STEPS PIXEL_UNIT"},
    "training.dqn.networks": {"training.dqn.networks": "fresh=fresh_networks load=load_pretrained"},
    "training.trpo": {"training.trpo.trainer": "CLIP FORBIDDEN"},
}


def _find_moved_name(module: str, name: str) -> object:
    """The `__getattr__` of a module in `MOVED_NAMES`, which Python calls for any name that the module lacks."""
    for home, entries in MOVED_NAMES[module.removeprefix("robench.")].items():
        for entry in entries.split():
            old, _, new = entry.partition("=")
            if old == name:
                return getattr(importlib.import_module(f"robench.{home}"), new or old)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module).setdefault("__getattr__", partial(_find_moved_name, module.__name__))


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """It answers only for the modules of robench that the two tables name."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        if package != "robench" or not (module in MOVED or module in MOVED_NAMES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None and module in MOVED:
            return importlib.util.spec_from_loader(name, self)
        if spec and module in MOVED_NAMES and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _WithOldNames(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        new_name = MOVED[module.__name__.removeprefix("robench.")]
        sys.modules[module.__name__] = importlib.import_module(f"robench.{new_name}")


def keep_old_paths() -> None:
    sys.meta_path.insert(0, _OldPaths())
