import runpy
import shutil
import sys
from pathlib import Path

import pytest

import robench
from robench import zoo
from robench.nn import weights
from robench.runner import stored_agents
from robench.storage import records
from tests.support import ROOT

BOARDS = ROOT / "leaderboards"


def test_they_take_under_10_mb():
    assert sum(path.stat().st_size for path in BOARDS.rglob("*")) < 10_000_000


def test_every_shipped_tensor_file_matches_its_checksum():
    paths = [*BOARDS.rglob("*.safetensors"), *(ROOT / "agents").rglob("*.safetensors")]
    assert paths and all(weights.load(path, require_checksum=True) for path in paths)


@pytest.mark.parametrize("board", sorted(BOARDS.iterdir()), ids=lambda p: p.name)
def test_a_board_is_complete_and_finds_its_weights_and_attacks(board):
    run = records.load(board)
    run.require_complete(run.manifest.agents)
    for record in [] if run.manifest.protocol.poisons or board.name.startswith("released") else run.manifest.agents:
        agent = zoo.load(stored_agents.locate(board, record))
        assert weights.fingerprint(agent.policy.state_dict()) == record.weights_sha256
        if board.name != "mujoco-ppo":  # it keeps no attacks
            assert stored_agents.prepared(board, record).keys() == record.prepared.keys()


def test_a_finished_run_is_published_slim_and_serves_as_a_baseline(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = runpy.run_path(ROOT / "scripts/publish.py")
    monkeypatch.setattr(sys, "argv", ["publish.py", "mujoco-linf", "--from", "run"])
    shutil.copytree(ROOT / "agents/Reacher-v5/plain", "renamed")
    robench.run(agent="renamed", attack="sarsa", eps=1.5, episodes=2, jobs=1, out="run")
    with pytest.raises(SystemExit, match="was not made by"):
        script["main"]()
    script["BOARDS"]["mujoco-linf"] = ["--episodes 2"]
    script["main"]()
    board = Path("leaderboards/mujoco-linf")
    others = {path.name for path in board.iterdir() if path.suffix not in (".csv", ".md")}
    assert list(Path("run/witnesses").glob("*.npz")) and others == {"run.json", "Reacher-v5.png"}
    assert (board / "episodes.csv").read_bytes() == Path("run/episodes.csv").read_bytes()
    assert robench.check(board, agent="Reacher-v5/plain", jobs=1).passed
