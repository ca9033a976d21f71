from pathlib import Path

import robench
from tests.browser import in_browser
from tests.faults import toys

PROBE = """
const links = [...document.querySelectorAll("a")];
const seen = {
  text: document.querySelector("table").innerText,
  targets: links.map(link => document.getElementById(link.hash.slice(1))?.textContent ?? null),
  images: [...document.images].map(image => image.src.slice(0, 5)),
};
"""


def test_the_page_opens_with_the_tolerances_and_links_to_the_explanation(sheet):
    suite = sheet('[faults."<b>lag"]\nfault = "delay"\nlevels = [1, 6]\n[faults.mass]')
    options = {"agent": "tests.faults.toys:controller", "env": toys.INTEGRATOR, "jobs": 1, "out": "run"}
    robench.run(suite, **options)
    robench.tolerance(suite=suite, **options)
    robench.explain("run", jobs=1)
    seen = in_browser("run/report.html", PROBE)
    assert seen["text"].startswith("Holds up to") and "24 ms" in seen["text"] and "<b>lag" in seen["text"]
    assert None not in seen["targets"]
    assert any("input_1 does most harm alone" in target for target in seen["targets"])
    assert len(seen["images"]) >= 4 and set(seen["images"]) == {"data:"}
    assert "3 steps (24 ms)" in Path("run/tolerance.html").read_text(encoding="utf-8")
