"""What the gate is told to allow, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, NamedTuple
from xml.etree import ElementTree

from pydantic import AfterValidator, Field

from robench.reporting import text
from robench.specs.base import Eps, Fraction, Spec, Weight


def _share(value: float) -> float:
    if value >= 1:
        raise ValueError(f"{value:g} would let any drop pass; it is a share, so write 0.1 for 10%")
    return value


Share = Annotated[Weight, AfterValidator(_share)]


class Tolerances(Spec):
    """`tolerance` and `certificate_tolerance` are shares of the baseline's figure; `rate_tolerance` is absolute.

    `alpha` is the chance of any false alarm over all cells. `min_worst` is one floor for every eps, or one by eps.
    """

    tolerance: Share = 0.1
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.05
    certificate_tolerance: Annotated[float, Field(ge=0, lt=5)] = 0.25
    rate_tolerance: Fraction = 0.1
    min_clean: float | None = None
    min_worst: float | dict[Eps, float] | None = None


class Check(Enum):
    """What a finding is about. Decisions rest on this, never on its words."""

    CLEAN = auto()
    WORST_CASE = auto()
    OTHER = auto()


class Finding(NamedTuple):
    """One check. `acceptable` is False for a failure that must not become the baseline even on request."""

    agent: str
    check: str
    passed: bool
    detail: str = ""
    baseline: float | None = None
    new: float | None = None
    acceptable: bool = True
    kind: Check = Check.OTHER

    def cells(self) -> list[str]:
        change = ""
        if self.baseline and self.new is not None:
            change = f"{(self.new - self.baseline) / abs(self.baseline):+.1%}"
        figures = text.number(self.baseline), text.number(self.new), change
        return ["ok" if self.passed else "FAIL", self.agent, self.check, *figures, self.detail]


HEADER = ["result", "agent", "check", "baseline", "new", "change", "detail"]


@dataclass(frozen=True)
class Verdict:
    """True when every check passed. `updated` tells that the new run has replaced the baseline."""

    findings: Sequence[Finding]
    warnings: Sequence[str] = ()
    updated: bool = False

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.passed]

    @property
    def passed(self) -> bool:
        return bool(self.findings) and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    @property
    def headline(self) -> str:
        count = len(self.findings)
        result = f"passed all {count} checks" if self.passed else f"failed {len(self.failures)} of {count} checks"
        return f"robench check {result}" + ("; the baseline was updated" if self.updated else "")

    def __str__(self) -> str:
        return f"{text.columns([HEADER, *(finding.cells() for finding in self.findings)])}\n\n{self.headline}"

    def markdown(self) -> str:
        rows = [HEADER]
        for finding in sorted(self.findings, key=lambda finding: finding.passed):
            result, *rest = map(text.markdown, finding.cells())
            rows.append([result if finding.passed else f"**{result}**", *rest])
        table = text.markdown_table(rows)
        return (
            "\n\n".join([f"## {self.headline}", table, *(f"> Warning: {text.markdown(w)}" for w in self.warnings)])
            + "\n"
        )

    def junit(self) -> str:
        root = ElementTree.Element("testsuites")
        counts = {"tests": str(len(self.findings)), "failures": str(len(self.failures)), "errors": "0"}
        suite = ElementTree.SubElement(root, "testsuite", counts, name="robench check")
        for finding in self.findings:
            _, agent, check, baseline, new, change, detail = map(text.printable, finding.cells())
            case = ElementTree.SubElement(suite, "testcase", classname=agent, name=check)
            message = " ".join(f"baseline {baseline}, new {new} {change} {detail}".split())
            tag, attributes = ("system-out", {}) if finding.passed else ("failure", {"message": message})
            ElementTree.SubElement(case, tag, attributes).text = message
        ElementTree.SubElement(suite, "system-err").text = "\n".join(map(text.printable, self.warnings))
        ElementTree.indent(root)
        return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]
