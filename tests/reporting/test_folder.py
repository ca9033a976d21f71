import csv
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import robench
from robench.storage import csvfile
from tests.support import save_tracker

HOSTILE = '=1+1, "$\\x{$ <script>|../a'


def test_a_users_text_stays_text(suite):
    run = robench.run(suite, agent=save_tracker(Path("agent"), name=HOSTILE), attack="random", jobs=1, out="run")
    with Path("run/leaderboard.csv").open() as stream:
        assert {row["agent"] for row in csv.DictReader(stream)} == {f"'{HOSTILE}"}
    assert "<script>" not in Path("run/report.html").read_text(encoding="utf-8")
    assert all(path.parent == run.folder for path in Path().rglob("*.png"))
    verdict = robench.check("run", "run")
    assert verdict.passed and "<script>" not in verdict.markdown() + verdict.junit()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text("a'=+-@,;\" é", min_size=1).filter(lambda text: text == text.strip()), st.floats(allow_nan=False))
def test_any_text_and_number_read_back(tmp_path_factory, text, number):
    path = tmp_path_factory.getbasetemp() / "round.csv"
    csvfile.write(path, ["text", "number"], [[text, number]])
    assert csvfile.read(path, ["text"], ["number"]) == [{"text": text, "number": number}]


def test_report_remakes_a_run_and_merges_only_comparable_ones(suite):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        robench.run(
            suite, agent=save_tracker(Path(f"agent-{name}"), name=name), attack="random", seed=seed, jobs=1, out=name
        )
    before = Path("a/leaderboard.csv").read_bytes()
    Path("a/leaderboard.csv").unlink()
    robench.report("a")
    assert Path("a/leaderboard.csv").read_bytes() == before
    assert set(robench.report("a", "b", out="both").leaderboard.agent) == {"a", "b"}
    assert robench.check("both", agent="agent-b", jobs=1).passed
    with pytest.raises(robench.NotComparableError, match="seed"):
        robench.report("a", "c")
    with pytest.raises(robench.InputError, match="would be lost"):
        robench.report("a", out="c")
