"""A damaged file means that its work is done again, or that its baseline is refused."""

import shutil
from pathlib import Path

import pytest

import robench
from tests.support import save_tracker


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-2] + bytes([content[-2] ^ 64]) + content[-1:])


def test_damaged_files_are_made_again_and_a_damaged_baseline_is_refused(suite, refused, no_plots):
    def episodes():
        robench.run(suite, agent="agent", attack="sarsa", eps=0.1, episodes=2, jobs=1, out="run")
        return Path("run/episodes.csv").read_bytes()

    save_tracker(Path("agent"))
    first = episodes()
    stored = {path: path.read_bytes() for path in Path("run/replay").rglob("*.safetensors")}
    assert len(stored) == 3
    for path, content in stored.items():
        flip_a_bit(path)
        assert f"{path}: is damaged" in refused("check", "--baseline", "run", "--agent", "agent", "--jobs", 1)
        path.write_bytes(content)

    for path in [*stored, *Path("cache").rglob("*.safetensors")]:
        flip_a_bit(path)
    shutil.rmtree("run/.jobs")
    assert episodes() == first and {path: path.read_bytes() for path in stored} == stored


def test_an_agents_damaged_weights_are_refused():
    flip_a_bit(save_tracker(Path("agent")) / "weights.safetensors")
    with pytest.raises(robench.InputError, match=r"weights\.safetensors: is damaged"):
        robench.load_agent("agent")
