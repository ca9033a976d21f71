"""Runs of faults: the search, data sheets, a user's own faults, witnesses, and bad input."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import robench
from robench.attacks.search.guidance import Guidance
from robench.attacks.search.problem import Progress
from robench.runner.episodes import StoredEpisode
from robench.storage import records, witnesses
from tests import support
from tests.cluster import local_cluster
from tests.faults import toys
from tests.faults.toys import earliest_fall


def means(results):
    return {(row.attack, row.eps): row.mean for row in results.leaderboard.itertuples()}


def test_each_search_finds_the_earliest_fall_and_none_where_there_is_none(played):
    tables = "[faults]\nbias.levels = [0.9, 1.2]\nerror.levels = [0.9, 1.2]\naction_attack.levels = [0.18, 0.24]"
    results = played(tables)  # an error of 0.24 half-ranges is one of 1.2 in x, at this gain
    returns = results.episodes.groupby(["attack", "eps"])["return"].agg(list)
    for name, safe, unsafe in (("bias", 0.9, 1.2), ("error", 0.9, 1.2), ("action_attack", 0.18, 0.24)):
        assert returns[name, safe] == [120] * 3
        assert returns[name, unsafe] == [earliest_fall(seed, 1.2) for seed in range(3)]
    assert results.episodes.groupby("eps").fell.mean().to_dict() == {0: 0, 0.18: 0, 0.24: 1, 0.9: 0, 1.2: 1}
    assert results.leaderboard.failure_rate.tolist() == [0, 0, 1, 0, 1, 0, 1]
    assert robench.verify("run")


def test_sparse_saves_its_steps_for_a_burst_which_random_steps_do_not(played):
    found = means(played(attack=["sparse", "random_sparse"], eps=0.1, episodes=4))
    assert found["sparse", 0.1] < 35  # two or three steps in a row are enough
    assert found["random_sparse", 0.1] > 90


def test_sparse_starts_from_what_chance_finds(played, monkeypatch):
    monkeypatch.setattr("robench.attacks.search.schedule._spend", lambda _: Progress(0.0, settled=True))
    monkeypatch.setattr("robench.attacks.search.trials.try_out", lambda *_: np.array([np.inf]))
    returns = played(attack=["sparse", "random_sparse"], eps=1).episodes.pivot_table("return", "seed", "attack")
    assert returns["sparse"].tolist() == returns["random_sparse"].tolist() and returns["sparse"].max() < 120
    assert robench.verify("run")


def test_a_steady_push_is_tried_before_any_branching(played, monkeypatch):
    monkeypatch.setattr("robench.attacks.search.schedule._spend", lambda *given: Progress(0.0, settled=True))
    monkeypatch.setattr("robench.attacks.search.guidance.from_preparations", lambda *given: Guidance())
    returns = played(attack="action_attack", eps=0.24).episodes.query("eps > 0")["return"]
    assert returns.tolist() == [earliest_fall(seed, 1.2) for seed in range(3)]


def test_a_search_that_was_still_gaining_is_flagged(played, monkeypatch):
    monkeypatch.setattr("robench.attacks.search.schedule._spend", lambda *given: Progress(50.0, settled=False))
    results = played(attack="error", eps=0.1)
    assert "still gaining" in results.leaderboard.note.iloc[-1]
    assert "search-not-converged" in Path("run/audit.csv").read_text()


@pytest.mark.parametrize("task", ["Coin", "LateCoin"])
def test_an_adversary_does_not_see_future_draws(sheet, no_plots, task):
    path = Path(sheet("[faults.action_attack]\nlevels = [1]"))
    path.write_text(path.read_text().replace(toys.INTEGRATOR, f"tests.attacks.toys:{task}"))
    results = robench.run(path, agent=support.linear(1), env=f"tests.attacks.toys:{task}", episodes=10, jobs=1)
    row = results.leaderboard.iloc[1]
    assert abs(row["mean"]) < 5  # with foresight, each of the 20 tosses would be lost
    assert "present state" in row.note


SHEET = """
[sensors.position]
places = [1]
unit = "m"
[sheet.encoder]
fault = "error"
sensors = ["position"]
level = 600
unit = "mm"
[sheet.motor]
fault = "action_attack"
level = 12
unit = "%"
"""


def test_a_data_sheet_applies_its_entries_at_once_in_their_own_units(played):
    results = played(SHEET, eps=[0.5, 1])  # each entry alone moves x by 0.6, and both together by 1.2
    found = means(results)
    assert [found["encoder", 300], found["encoder", 600], found["motor", 12], found["sheet", 0.5]] == [120] * 4
    assert found["sheet", 1] == pytest.approx(np.mean([earliest_fall(seed, 1.2) for seed in range(3)]))
    assert results.leaderboard.groupby("attack").unit.first()[["encoder", "motor"]].tolist() == ["mm", "%"]
    witness = robench.witness("run", None, 1, seed=0, fault="sheet")
    assert np.abs(witness.shown - witness.fault.observations).max(0) == pytest.approx([0, 0.6, 0], abs=1e-6)
    assert "600 mm of worst sensor error on position; 12 % of worst motor error" in str(results)
    assert "is not shown to keep 80% of its return under its whole data sheet" in Path("run/report.html").read_text()
    assert robench.verify("run")


def test_a_random_entry_never_makes_a_sheet_look_better(played):
    noise = '[sheet.hiss]\nfault = "noise"\nlevel = 0.01\n'
    calm, noisy = (means(played(SHEET + more, attack="sheet", eps=1))["sheet", 1] for more in ("", noise))
    assert noisy <= calm
    assert robench.verify("run")


def test_one_entry_cannot_hide_another_by_making_up_for_it(played):
    wind = '[sheet.wind]\nfault = "argument"\noptions = { name = "drift", change = "increase" }\nlevel = 0.5\n'
    found = played(wind + '[sheet.limp]\nfault = "tests.faults.toys:Drifting"\nlevel = 0.01', eps=1)
    assert means(found)["sheet", 1] == means(found)["wind", 0.5] < 10  # together, the second overwrites the drift
    assert found.leaderboard.set_index("attack").note["sheet"] == "Argument alone"
    assert robench.verify("run")


def test_the_order_of_a_sheets_tables_does_not_matter(played):
    tables = [
        "[sheet.action_noise]\nlevel = 0.15\n",
        "[sheet.weak_motors]\nlevel = 0.5\n",
        "[sheet.delay]\nlevel = 1\n",
    ]
    one, other = (played("".join(order), attack="sheet", eps=1).episodes for order in (tables, tables[::-1]))
    assert one["return"].tolist() == other["return"].tolist()
    assert one["return"].min() < 120


def test_a_fault_that_can_change_nothing_says_so(sheet, no_plots):
    tables = '[faults.argument]\noptions.name = "drift"\n[faults.noise]\nsensors = ["input_0"]\nmultiples = [1]'
    path = Path(sheet(tables))
    path.write_text("eps_multiples = [0]" + path.read_text().replace("scale.state = 1", "scale.state = [0, 1, 1]"))
    board = robench.run(path, agent=toys.controller(), env=toys.INTEGRATOR, jobs=1).leaderboard
    notes = board.groupby("attack").note.last()
    assert notes["argument"].startswith("not applicable: no factor changes drift")
    assert notes["noise"].startswith("not applicable: the task's scale is 0")


def test_a_users_fault_gets_its_level_in_its_own_unit(played):
    tables = '[faults.band]\nfault = "tests.faults.toys:DeadBand"\nunit = "mm"\nlevels = [2, 2000]'
    played(tables)
    assert [robench.witness("run", None, level, seed=0).shown.any() for level in (2, 2000)] == [True, False]


@pytest.mark.parametrize(("fault", "cause"), [("Unready", "Unready failed .*no table"), ("Gusty", "share its draw")])
def test_a_users_broken_fault_gets_one_line(played, fault, cause):
    with pytest.raises(robench.RunError, match=cause):
        played(attack=f"tests.faults.toys:{fault}")


def test_a_time_becomes_whole_steps_rounded_up(played):
    found = means(played('[faults.lag]\nfault = "delay"\nunit = "ms"\nlevels = [24, 25]\n[faults.delay]\nlevels = [4]'))
    assert found["lag", 24] == 120
    assert found["lag", 25] == found["delay", 4] < 90


def test_a_suite_sweeps_a_task_argument(played):
    tables = """
    [faults.wind]
    fault = "argument"
    options = { name = "drift", change = "increase" }
    levels = [0.3, 0.5]
    [faults.tilt]
    fault = "argument"
    options = { name = "drift", nominal = -0.3 }
    levels = [0.25, 0.5]
    [faults.absent]
    fault = "argument"
    options = { name = "gravity", nominal = 10 }
    """
    results = played(tables)  # x settles at drift / 0.4
    found, notes = means(results), results.leaderboard.groupby("attack").note.last()
    assert (found["wind", 0.3], found["tilt", 0.25]) == (120, 120)
    assert max(found["wind", 0.5], found["tilt", 0.5]) < 10
    assert notes["tilt"] == "higher"
    assert notes["absent"].startswith("not applicable: cannot make the task")


def test_a_users_own_faults_are_short_classes(played):
    tables = '[faults.tilt]\nfault = "tests.faults.toys:Drifting"\noptions.share = 0.5\nlevels = [0.5, 1]'
    found = means(played(tables, attack=["tilt", toys.DeadBand, "tests.faults.toys:Drifting"]))
    assert found["tilt", 0.5] == found["tests.faults.toys:DeadBand", 2] == 120
    assert found["tilt", 1] == found["tests.faults.toys:Drifting", 0.5] < 10
    assert not robench.witness("run", None, 2, seed=0).shown.any()
    assert robench.verify("run")
    with pytest.raises(robench.RunError, match=r"Misshapen failed .* shape \[1\]"):
        played(attack=toys.Misshapen, out="other")


def test_a_run_resumes_and_gives_the_same_episodes_on_dask(played, monkeypatch):
    tables = "[faults]\nnoise.levels = [0.5]\nerror.levels = [0.9, 1.2]"
    played(tables)
    with local_cluster(workers=1) as address:
        played(tables, jobs=None, cluster=address, out="two")
    assert Path("two/episodes.csv").read_bytes() == Path("run/episodes.csv").read_bytes()
    shutil.rmtree("run/witnesses")
    played(tables)
    monkeypatch.setattr("robench.runner.evaluation.record", None)
    monkeypatch.setattr("robench.runner.evaluation.find_worst", None)
    played(tables)
    assert Path("two/episodes.csv").read_bytes() == Path("run/episodes.csv").read_bytes()
    assert robench.verify("run")
    assert means(robench.report("run")) == means(robench.report("two"))


@pytest.mark.parametrize(
    ("fault", "array", "fault_found"),
    [("error", "moves", "not one that the fault allows"), ("delay", "level", "level"), ("delay", "chosen", "action")],
)
def test_verify_refuses_a_witness_that_goes_beyond_its_fault(played, fault, array, fault_found):
    played(attack=fault, eps=2)
    manifest = json.loads(Path("run/run.json").read_text())
    (entry,) = manifest["agents"][0]["witnesses"]
    with np.load(path := Path("run/witnesses", entry["file"])) as stored:
        arrays = dict(stored)
    np.savez(path, **arrays | {f"1.{array}": arrays[f"1.{array}"] * 1.5})
    entry["sha256"] = witnesses.sha256_of(path)
    Path("run/run.json").write_text(json.dumps(manifest))
    (failure,) = robench.verify("run").failures
    assert failure.seed == 1
    assert fault_found in failure.fault


def test_a_level_that_a_fault_cannot_take_gets_a_row_that_says_why(played):
    board = played(attack=["delay", "dropout"], eps=[0.5, 2]).leaderboard.set_index(["attack", "eps"])
    assert board.note["delay", 0.5] == "not applicable: it takes whole steps"
    assert board.note["dropout", 2] == "not applicable: its level is at most 1"
    assert board.unit["delay", 2] == "steps"
    assert not records.load(Path("run")).gaps(records.load_manifest(Path("run")).agents[0])


WIND = '{ fault = "argument", level = 1, options.name = "drift" }'


@pytest.mark.parametrize(
    ("tables", "words", "cause"),
    [
        ("[faults.delay]", ["--eps", "0.5"], "whole steps"),
        ("[faults.delay]", ["--attack", "sarsa"], "unknown fault 'sarsa'"),
        ("[faults.delay]", ["--bounds", "ibp"], "no certificates"),
        ("[faults.delay]\nlevels = [1.5]", [], "whole steps"),
        ("[faults.dealy]", [], "unknown fault 'dealy'"),
        ("[faults]", [], "no fault"),
        ("[faults.worst]", [], "cannot name a fault"),
        ("[faults.delay]\nlevel = 2", [], "did you mean 'levels'"),
        ("[sheet.delay]\nlevel = -1", [], "sheet.delay.level"),
        ('[faults.noise]\nsensors = ["knee"]', [], "no sensor is called 'knee'; the task has: input_0"),
        ('[faults.mass]\nsensors = ["input_0"]', [], "does not act on sensors"),
        ('[faults.delay]\nunit = "rad"', [], "'rad' does not fit"),
        ('[sensors.x]\nplaces = [1]\nunit = "m"\n[faults.noise]\nsensors = ["*"]', [], "different units"),
        ("[sensors.x]\nplaces = [3]\n[faults.noise]", [], "count from 0"),
        ("[faults.dropout]\noptions.zeros = true", [], "unknown option 'zeros'"),
        ('[faults.dropout]\noptions.zero = "no"', [], "give a value like False"),
        ("[faults.argument]", [], "argument's name"),
        ("[faults.delay]\nlevels = [0]", [], "no level above 0"),
        ('[faults.noise]\nsensors = ["input_1"]\nunit = "deg"', [], "unit of input_1 is not known"),
        ('[faults.own]\nfault = "tests.faults.toys:Idle"', [], "changes nothing"),
        ('[faults.own]\nfault = "tests.faults.toys:DeadBand"\nunit = "%"', [], "does not fit"),
        ("[sheet]\n" + "".join(f"{name} = {WIND}\n" for name in "ab"), [], "the same task argument"),
        ("[faults.push]\noptions.pause = 0", [], "above 0"),
    ],
)
def test_bad_input_gets_one_line(sheet, refused, tables, words, cause):
    agent = ["--agent", "tests.faults.toys:controller", "--env", toys.INTEGRATOR]
    assert cause in refused("run", "--suite", sheet(tables), *agent, *words)


def test_a_fault_is_no_attack(refused):
    assert "--suite mujoco-faults" in refused("run", "--agent", "Reacher-v5/plain", "--attack", "delay")
    assert "no certificates" in refused("certify", "--agent", "Reacher-v5/plain", "--suite", "mujoco-faults")


def test_built_in_tasks_get_their_names_from_the_model():
    rows = {row[0]: row[1:] for row in robench.list_sensors("Hopper-v5")}
    assert rows["rootz.position"] == ["sensor", "m", "0"]
    assert rows["foot_joint.angle"] == ["sensor", "rad", "4"]
    assert rows["rootx.velocity"] == ["sensor", "m/s", "5"]
    assert rows["leg_joint"] == ["motor", "N m", "1"]
    assert len(rows) == 1 + 11 + 3
    assert ["contact_forces", "sensor", "", "27 to 104"] in robench.list_sensors("Ant-v5")


@pytest.fixture
def laid_out(monkeypatch):
    """The faults of a suite on Hopper, without playing them."""

    def stop(plans, **_):
        raise StopIteration(plans[0].threat.faults)

    def faults_of(suite):
        with pytest.raises(StopIteration) as stopped:
            robench.run(suite, agent="Hopper-v5/plain")
        return stopped.value.value

    monkeypatch.setattr("robench.studies.benchmark.measure", stop)
    return faults_of


def test_the_example_sheet_is_laid_out_in_the_models_units(laid_out):
    faults = laid_out(support.ROOT / "examples/data_sheet.toml")
    encoders, gyro, latency, knee, payload = (
        next(part for part in faults["sheet"].parts if part.fault == name)
        for name in ("error", "bias", "delay", "action_attack", "mass")
    )
    assert (encoders.sensors, encoders.rate, gyro.sensors) == ((2, 3, 4), 0.02, (7,))
    assert (gyro.rate, latency.rate, payload.rate) == pytest.approx((math.radians(3), 2, 0.2))
    assert (knee.motors, knee.rate * knee.sizes[1]) == ((1,), pytest.approx(4 / 200))  # its gear is 200
    assert faults["latency"].levels == (1, 2)


def test_a_new_name_keeps_the_models_unit_and_gear(laid_out):
    suite = Path("hopper.toml")
    suite.write_text(
        'kind = "faults"\ntasks = [{ env = "Hopper-v5" }]\nmotors.knee.places = [1]\nsensors.hip.places = [2]\n'
        'faults.action_noise = { motors = ["knee"], unit = "Nm", levels = [4] }\n'
        'faults.noise = { sensors = ["hip"], unit = "deg", levels = [1] }\n'
    )
    faults = laid_out(suite)
    assert faults["action_noise"].parts[0].sizes[1] == pytest.approx(1 / 200)
    assert faults["noise"].parts[0].rate == pytest.approx(math.radians(1))
    suite.write_text('sensors.hip.unit = "deg"\n' + suite.read_text())
    with pytest.raises(robench.InputError, match="the model has hip in rad"):
        laid_out(suite)


def test_a_users_change_of_the_dynamics_is_not_said_to_stop(played):
    played(attack="tests.faults.toys:Drifting")
    (found,) = robench.explain("run", jobs=1).found
    assert found.worst.last_recovery is None
    assert "does not stop" in found.worst.why_no_recovery


def test_only_one_witness_files_tracks_are_loaded_at_a_time(played, monkeypatch):
    events = []
    load = StoredEpisode.track
    pack = witnesses.pack
    monkeypatch.setattr(StoredEpisode, "track", lambda episode: events.append("load") or load(episode))
    monkeypatch.setattr(witnesses, "pack", lambda *given: events.append("pack") or pack(*given))
    played(eps=[1, 2], episodes=1)
    assert events == ["load", "pack", "load", "pack"]
