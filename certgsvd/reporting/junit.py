"""JUnit XML, which CI services show as test results."""

from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

from certgsvd.reporting.text import printable


@dataclass(frozen=True)
class Case:
    """The verdict "proved" is a pass, "error" an error, and any other a failure."""

    suite: str
    name: str
    verdict: str
    message: str
    seconds: float
    remarks: Sequence[str] = ()


def document(cases: Sequence[Case]) -> bytes:
    root = ElementTree.Element("testsuites", _counts("certgsvd", cases))
    for name in dict.fromkeys(case.suite for case in cases):
        own = [case for case in cases if case.suite == name]
        ElementTree.SubElement(root, "testsuite", _counts(name, own)).extend(map(_element, own))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True) + b"\n"


def _counts(name: str, cases: Sequence[Case]) -> dict[str, str]:
    verdicts = [case.verdict for case in cases]
    return {
        "name": printable(name),
        "tests": str(len(cases)),
        "failures": str(len(cases) - verdicts.count("proved") - verdicts.count("error")),
        "errors": str(verdicts.count("error")),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }


def _element(case: Case) -> ElementTree.Element:
    # XML cannot hold most control characters, even escaped, so they are spelt out.
    suite, name, message = map(printable, (case.suite, case.name, case.message))
    element = ElementTree.Element("testcase", classname=suite, name=name, time=f"{case.seconds:.3f}")
    text = "\n".join([message, *map(printable, case.remarks)])
    if case.verdict == "proved":
        ElementTree.SubElement(element, "system-out").text = text
    else:
        tag = "error" if case.verdict == "error" else "failure"
        ElementTree.SubElement(element, tag, type=case.verdict, message=message).text = text
    return element
