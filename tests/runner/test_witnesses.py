"""The row `combined`, the witnesses of its episodes, and `robench verify`."""

import hashlib
import json
import shutil
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import robench
from robench.attacks import Attack
from robench.rollout import verification
from robench.storage import csvfile, records
from robench.storage.records import EPISODE_COLUMNS

AGENT, EPS = "Hopper-v5/plain", (0.15, 0.3)
SUITE = """
attacks = ["random", "action"]
bounds = ["ibp"]
tasks = [{ env = "Hopper-v5", eps = 0.075 }]
budgets.standard = { episodes = 2, certified_states = 4, search = { steps = 300 } }
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("witnessed")
    (folder / "suite.toml").write_text(SUITE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("robench.reporting.plots.figures", lambda *_: {})
        return robench.run(folder / "suite.toml", agent=AGENT, eps=EPS, jobs=1, out=folder / "run")


@pytest.fixture
def run(results):
    return Path(shutil.copytree(results.run.folder, "run"))


def test_combined_is_each_seeds_lowest_episode_over_attacks_and_smaller_eps(results):
    board = results.leaderboard.set_index(["attack", "eps"])
    for eps in EPS:
        lowest = results.episodes.query("eps <= @eps").groupby("seed")["return"].min()
        assert board.loc[("combined", eps), "mean"] == pytest.approx(lowest.mean())
        assert board.loc[("published", eps), "note"] in ("random", "action")
    assert board.loc[("combined", EPS[1]), "mean"] <= board.loc[("combined", EPS[0]), "mean"]


def test_a_witness_replays_in_plain_gymnasium_within_its_budget(results):
    agent, scale = robench.load_agent(AGENT), np.array(results.run.manifest.agents[0].scale.state)
    witness, env = robench.witness(results.run.folder, "plain", EPS[0], 1), gym.make("Hopper-v5")
    observation, total = env.reset(seed=1)[0], 0
    for shown, action in zip(witness.shown, witness.actions, strict=True):
        assert (abs(shown - observation) <= EPS[0] * scale + 1e-5).all()
        assert agent.predict(shown)[0] == pytest.approx(action, abs=1e-4)
        observation, reward, terminated, truncated, _ = env.step(action)
        total += reward
    assert terminated or truncated
    assert total == witness.total == results.episodes.query("seed == 1 and eps <= @EPS[0]")["return"].min()


def test_verify_passes_on_an_honest_run(run, command):
    result = command("verify", run)
    assert result.code == 0 and "all 4 witnesses hold" in result.out


def forge(run, change):
    """Change seed 0's first witness, and make every hash and return in the run agree with it."""
    manifest = json.loads((run / "run.json").read_text())
    entry = manifest["agents"][0]["witnesses"][0]
    with np.load(path := run / "witnesses" / entry["file"]) as stored:
        arrays = dict(stored)
    shown = np.frombuffer(arrays.pop("0.planes").T.tobytes(), "<f4").reshape(-1, 11)
    parts = {"shown": shown.copy(), **{name: arrays[f"0.{name}"] for name in ("actions", "total", "states")}}
    before = float(parts["total"])
    change(parts)
    parts["shown"] = np.frombuffer(zlib.compress(parts["shown"].tobytes()), np.uint8)
    np.savez(path, **arrays | {f"0.{name}": value for name, value in parts.items()})
    entry["sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
    (run / "run.json").write_text(json.dumps(manifest))
    rows = records.load(run).episodes
    rows = [row._replace(total_reward=float(parts["total"])) if row.total_reward == before else row for row in rows]
    csvfile.write(run / "episodes.csv", EPISODE_COLUMNS, rows)


def add(name, index, amount):
    return lambda parts: np.add.at(parts[name], index, amount)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (add("shown", (5, 0), 0.06), "step 5 is not within eps"),
        (add("shown", (5, 0), np.nan), "step 5 is not within eps"),
        (add("actions", (7, 1), 0.01), "step 7 is not the agent's"),
        (lambda parts: parts.update(total=parts["total"] - 1), "and claims"),
        (lambda parts: parts.update(shown=parts["shown"][:-1], actions=parts["actions"][:-1]), "goes on after"),
        (add("states", (2, 0), -0.01), "not in the stored state at step 20"),
    ],
)
def test_a_forged_witness_fails(run, command, change, fault):
    forge(run, change)
    result = command("verify", run)
    assert result.code == 1 and fault in result.out


def test_a_damaged_or_missing_witness_never_passes(run, command):
    file = next((run / "witnesses").glob("*.npz"))
    file.write_bytes(file.read_bytes()[:-1])
    assert command("verify", run).code == 1
    file.unlink()
    result = command("verify", run)
    assert result.code == 2 and "holds no witness" in result.err


class OtherCpu(gym.Wrapper):
    """Differs in the last digits of every step."""

    def step(self, action):
        self.unwrapped.data.qvel[:] *= 1 + 1e-13
        return self.env.step(action)


def test_on_another_cpu_a_witness_is_checked_step_by_step(results):
    claim = verification.Claim(np.array(results.run.manifest.agents[0].scale.state), "linf", None, False)
    witness, policy = robench.witness(results.run.folder, None, EPS[0], 0), robench.load_agent(AGENT)
    assert verification.check(witness, claim, OtherCpu(gym.make("Hopper-v5")), policy) is True
    assert verification.check(witness, claim, gym.make("Hopper-v5"), policy) is False


def test_the_verifier_shares_no_code_with_the_search():
    imports = [line for line in Path(verification.__file__).read_text().splitlines() if "import" in line]
    assert {line.split()[1] for line in imports if "robench" in line} == {
        "robench.envs.stability",
        "robench.policies",
        "robench.rollout.episodes",  # only for what counts as success
        "robench.storage.tracks",
        "robench.storage.witnesses",
        "robench.threats.faults",  # what each fault is, and none of the search for its moves
    }


@pytest.mark.usefixtures("no_plots")
def test_full_plays_all_that_standard_does():
    Path("suite.toml").write_text("""
        attacks = ["random"]
        bounds = ["ibp"]
        tasks = [{ env = "Reacher-v5", eps = 1.5 }]
        budgets.standard = { certified_states = 4, search = { steps = 200 } }
        budgets.full = { certified_states = 4, more_attacks = [], search = { steps = 300 } }
    """)
    standard, full = (
        robench.run("suite.toml", agent="Reacher-v5/plain", eps=1.5, episodes=2, budget=budget, jobs=1, out=budget)
        for budget in ("standard", "full")
    )
    own, included, further = (
        results.episodes.query("attack == @name")["return"].to_numpy()
        for results, name in [(standard, "search"), (full, "standard/search"), (full, "search")]
    )
    assert own.tolist() == included.tolist() and (further <= own).all()


class Budgeted(Attack):
    """Shifts each input by a share of eps that follows from the budget."""

    @classmethod
    def strength(cls, budget):
        return budget.certified_states

    def perturb(self, turn):
        return turn.box.centre.lerp(turn.box.upper, self.target.budget.certified_states / 10)


@pytest.mark.usefixtures("no_plots")
def test_an_attack_is_played_anew_for_each_strength_that_it_declares():
    Path("suite.toml").write_text("""
        attacks = ["random"]
        bounds = ["ibp"]
        tasks = [{ env = "Reacher-v5", eps = 1.5 }]
        budgets.standard = { certified_states = 4 }
    """)
    given = {"agent": "Reacher-v5/plain", "attack": Budgeted, "eps": 1.5, "episodes": 1, "jobs": 1, "out": "run"}
    weak = robench.run("suite.toml", **given).episodes["return"].tolist()
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("= 4", "= 8"))
    strong = robench.run("suite.toml", **given).episodes["return"].tolist()
    assert weak[0] == strong[0]
    assert weak[1] != strong[1]
