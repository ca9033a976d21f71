"""What a training run does to its folder: checkpoints that are checked, and nothing lost."""

import io
import json
from pathlib import Path

import numpy as np
import pytest

import robench
from robench.training import checkpoint
from robench.training.trpo import TRPO
from tests.support import TRACK, save_tracker

RECIPE = f"""
trainer = "trpo"
env = "{TRACK}"
hidden = [4]
value_hidden = [4]
value_steps = 2
envs = 2
batch_size = 20
steps = 60
eval_every = 20
checkpoint_every = 20
eval_episodes = 1
card_episodes = 1
"""
SAVED = Path("agent/checkpoint.npz")


@pytest.fixture(autouse=True)
def _recipe_and_no_plot(monkeypatch):
    Path("recipe.toml").write_text(RECIPE)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, stream, **_: stream.write(b"plot"))


def train(out="agent"):
    robench.train("recipe.toml", out=out)
    return Path(out, "weights.safetensors").read_bytes()


def interrupt(monkeypatch):
    """Train until the second checkpoint is written."""
    advance = TRPO.advance

    def until_stopped(trainer):
        if trainer.step == 40:
            raise KeyboardInterrupt
        advance(trainer)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TRPO, "advance", until_stopped)
        train()


def contents(folder="agent"):
    return {path: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def test_damage_anywhere_in_a_checkpoint_is_found_or_changes_nothing():
    arrays, rng, path = {"a": np.arange(50.0), "b": np.eye(3, dtype=bool)}, np.random.default_rng(0), Path("saved.npz")
    checkpoint.save(path, {"recipe": {}}, arrays)
    whole, found = path.read_bytes(), 0
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
        try:
            with checkpoint.opened(path) as (header, read):
                assert header["recipe"] == {} and all(np.array_equal(read[name], arrays[name]) for name in arrays)
        except checkpoint.DamagedCheckpointError:
            found += 1
    assert found > 200


def with_other_weights(content):
    stream, arrays = io.BytesIO(), dict(np.load(io.BytesIO(content)))
    np.savez(stream, **arrays | {"policy": 0 * arrays["policy"]})  # a valid zip, which only the checksum can expose
    return stream.getvalue()


@pytest.mark.parametrize("damage", [with_other_weights, lambda content: content[:-100], lambda content: b""])
def test_a_damaged_checkpoint_is_kept_and_the_work_done_again(damage, monkeypatch, capsys):
    interrupt(monkeypatch)
    SAVED.write_bytes(damaged := damage(SAVED.read_bytes()))
    assert train() == train("whole") and "damaged" in capsys.readouterr().err
    assert Path("agent/checkpoint.damaged-1.npz").read_bytes() == damaged


@pytest.mark.parametrize("version", [1, 3])
def test_a_checkpoint_of_the_first_format_resumes_and_a_later_one_is_refused(version, monkeypatch, refused, capsys):
    interrupt(monkeypatch)
    arrays = {name: array for name, array in np.load(io.BytesIO(SAVED.read_bytes())).items() if name != "checksum"}
    header = json.loads(str(arrays["header"])) | {"format_version": version}
    np.savez(SAVED, **arrays | {"header": np.array(json.dumps(header))})
    if version == 1:
        assert train() == train("whole") and "warning" not in capsys.readouterr().err
    else:
        assert "upgrade robench" in refused("train", "recipe.toml", "--out", "agent")


@pytest.mark.parametrize("beside_the_recipe", [False, True])
@pytest.mark.parametrize(
    "name", ["metrics.csv", "learning_curve.png", "agent.toml", "weights.safetensors", "tensorboard", "recipe.toml"]
)
def test_a_users_file_is_never_replaced(name, beside_the_recipe, refused):
    Path("agent").mkdir()
    if beside_the_recipe:
        Path("agent/recipe.toml").write_text(RECIPE)
    Path("agent", name).write_text("mine = 1")
    before = contents()
    refused("train", "recipe.toml", "--out", "agent")
    assert contents() == before


def test_a_users_checkpoint_and_an_imported_agent_are_never_replaced(refused):
    save_tracker(Path("imported"))
    Path("imported/recipe.toml").write_text(RECIPE)
    SAVED.parent.mkdir()
    np.savez(SAVED, mine=np.ones(3))
    for folder in ("agent", "imported"):
        before = contents(folder)
        assert "move it away" in refused("train", "recipe.toml", "--out", folder)
        assert contents(folder) == before


def test_a_finished_agent_outlasts_a_second_run_that_fails(monkeypatch):
    weights = train()
    SAVED.unlink()
    before = contents()
    interrupt(monkeypatch)
    assert contents().items() >= before.items()
    assert train() == weights
