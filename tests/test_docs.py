"""Every robench command in the README and the manual runs, cut down to the least work."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from tests.importers.policies import to_onnx
from tests.support import ROOT, SHARED

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
POISON = """
kind = "poison"
agents = { trpo = {} }
tasks = [{ env = "Hopper-v5" }]
budgets.standard = { train_seeds = 1, batches = 1, batch_size = 200 }
"""
SMALL = {
    "run": "--episodes 2 --jobs 1 --attack random --eps 0.1",
    "check": "--jobs 1",
    "certify": "--states 8",
    "train": "--set steps=100 --set robust.eps.start_step=0 --set robust.eps.steps=50 --set card_episodes=1",
}


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("robench ")]


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_its_commands_run(page, command):
    if "model.zip" in page.read_text(encoding="utf-8"):
        model = PPO("MlpPolicy", env := VecNormalize(make_vec_env("Hopper-v5")), device="cpu", seed=0)
        model.save("model.zip"), model.save("new_model.zip"), env.save("vecnormalize.pkl")
    if "policy.onnx" in page.read_text(encoding="utf-8"):
        to_onnx(torch.nn.Linear(11, 3), torch.zeros(1, 11))
    Path("poison.toml").write_text(POISON)
    for words in commands(page):
        if "model_best.model" in " ".join(words):
            if not SHARED.is_dir():
                continue
            shutil.copytree(SHARED / "agents/sa-ddpg/config", "config")
            shutil.copytree(SHARED / "agents/sa-ddpg/models/sa-ddpg-convex/ddpg_Ant-v2", "ddpg_Ant-v2")
        if "cleanrl_agent:policy" in words:
            continue  # it needs a trained model, which the test of that example makes
        small = "--suite poison.toml --episodes 1 --jobs 1" if "mujoco-poison" in words else SMALL.get(words[0], "")
        small = "--episodes 4 --attacked-episodes 0 --jobs 1" if "smoothing" in words else small
        result = command(*words, *small.split())
        assert result.code == 0, (words, result.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor
