import pytest

import robench
from robench.reporting.paper import latex_text
from tests.browser import in_browser
from tests.support import save_tracker

NAMES = ["<script>", "=1+1", "a_b%", "../x"]
# Clicks the heading of the clean return twice and then an agent, and leaves what it saw in the title.
PROBE = """
const table = document.querySelector("table.ranking");
const names = () => [...table.tBodies[0].rows].map(r => r.querySelector("a").textContent);
const opened = () => [...document.querySelectorAll("details[open] summary")].map(each => each.firstChild.data.trim());
const seen = { scripts: document.scripts.length, first: document.querySelector("table") === table, closed: opened() };
const clean = [...table.tHead.rows[0].cells].find(heading => heading.textContent === "Clean");
clean.click(); seen.up = names();
clean.click(); seen.down = names();
table.querySelector("a").click(); seen.opened = opened();
seen.marks = [...new Set([...table.querySelectorAll(".mark")].map(mark => mark.title.includes("weaker kind")))];
seen.fits = document.documentElement.scrollWidth <= innerWidth;
"""


@pytest.fixture(scope="module")
def folder(suite, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    agents = [save_tracker(root / str(index), (1, 5 * index), name) for index, name in enumerate(NAMES)]
    return robench.report(robench.run(suite, agent=agents, attack="random", jobs=1, out=root / "run").folder).folder


def test_the_page_sorts_by_number_and_shows_names_as_text_in_chromium(folder):
    seen = in_browser(folder / "report.html", PROBE)
    assert seen["scripts"] == 2 and seen["up"] == NAMES[::-1] and seen["down"] == NAMES
    assert seen["first"] and seen["fits"] and seen["marks"] == [True]
    assert seen["closed"] == [] and seen["opened"] == NAMES[:1]


def test_names_stay_text_in_latex_markdown_and_file_names(folder):
    latex, markdown = ((folder / f"tables.{form}").read_text(encoding="utf-8") for form in ("tex", "md"))
    assert all(name in latex for name in [r"\textless{}script\textgreater{}", r"a\_b\%", "=1+1", "../x"])
    assert latex_text("\\input{x} -3") == r"\textbackslash{}input\{x\} $-$3"
    assert "<script>" not in markdown and "a&#95;b%" in markdown
    assert [path.read_bytes()[:4] for path in folder.glob("*.pdf")] == [b"%PDF"] * 2
    assert sorted(path.name for path in folder.parent.iterdir()) == ["0", "1", "2", "3", "run"]
