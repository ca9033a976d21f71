"""A program that calls robench finds its process as it was. That takes a new process, which never had robench in it."""

import subprocess
import sys
from pathlib import Path

from tests.support import ROOT

RELEASED = ROOT / "tests/released"
PROGRAM = """
import logging, os, random, signal, sys, warnings

# What these do as they are imported is their own affair.
import gymnasium as gym, matplotlib.figure, numpy as np, pandas, scipy.stats, stable_baselines3, threadpoolctl, torch
import torch._dynamo

def state():
    return {
        "torch's threads": torch.get_num_threads(),
        "other threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "torch's modes": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "denormal numbers": torch.tensor(1e-40).mul(1).item(),
        "generators": (torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate()),
        "NumPy's errors": np.geterr(),
        "registry": dict(gym.registry),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)],
        "environment": (dict(os.environ), os.getcwd(), list(sys.path)),
        "plot style": {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"},
        "allocator": list(allocator_calls),
    }

allocator_calls = []
sys.addaudithook(lambda event, given: event == "ctypes.dlsym" and "mall" in given[1] and allocator_calls.append(given))
torch.set_num_threads(3)
threadpoolctl.threadpool_limits(2, user_api="blas")
gym.register("Mine-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=10)
gym.make("Reacher-v5").close()
before = state()

import robench

released = sys.argv[1]
robench.train(f"{released}/ddpg.toml", out="trained")
attacks = ["sarsa", "director", "learned", "search"]
robench.run("suite.toml", agent="trained", attack=attacks, episodes=2, jobs=1, out="run")
robench.verify("run")
robench.check("run", "run")
robench.certify(f"{released}/agents/dqn", suite="suite.toml")
for name, value in state().items():
    if value != before[name]:
        print(name, "changed from", before[name], "to", value)

from robench.nn import allocator

allocator.tune_allocator()
assert state()["allocator"] or not allocator._tuned, "the hook must notice what the command line does"
"""


def test_training_measuring_and_checking_change_no_setting_of_the_process():
    suite = (RELEASED / "suite.toml").read_text().replace("steps = 4000", "steps = 1000")
    Path("suite.toml").write_text(suite + "[budgets.standard.search]\nsteps = 200\n")
    done = subprocess.run([sys.executable, "-c", PROGRAM, RELEASED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout == ""
