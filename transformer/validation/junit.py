"""A report as JUnit XML, which CI systems show as a list of tests."""

import re
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from shardwright.errors import ShardwrightError
from shardwright.files import check_output, staged
from shardwright.validation.results import Report

_NOT_XML = re.compile("[^\t\n\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def _text(text: str) -> str:
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)


def check_junit_path(path: Path, *, force: bool) -> None:
    """Refuse a path that is taken, unless by an earlier report: CI writes one on every run."""
    if path.is_file() and not force:
        with suppress(OSError), path.open("rb") as file:
            force = b"<testsuite" in (head := file.read(200)) or not head
    if path.is_dir():
        raise ShardwrightError(f"{path} is a folder. Give --junit the name of a file.")
    check_output(path, force=force)


def write_junit(report: Report, suite_name: str, path: Path) -> None:
    """Write one test for each check and each output."""
    trail = [f"first divergence: {report.first_divergence}"] if report.first_divergence else []
    trail += [f"rerun: {report.reproducer}"] if report.reproducer else []
    tests = [(check.name, check.passed, check.detail) for check in report.checks]
    tests += [(f"output {o.name}", o.passed, f"{o.case}: {o.problem}") for o in report.outputs]
    counts = {"tests": str(len(tests)), "failures": str(sum(not test[1] for test in tests))}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=_text(suite_name), errors="0")
    for name, passed, problem in tests:
        case = ElementTree.SubElement(
            suite, "testcase", classname=_text(suite_name), name=_text(name)
        )
        if not passed:
            failure = ElementTree.SubElement(case, "failure", message=_text(problem))
            failure.text = _text("\n".join([problem, *trail]))
    ElementTree.SubElement(suite, "system-out").text = _text(str(report))
    ElementTree.indent(root)
    with staged(path) as draft:
        ElementTree.ElementTree(root).write(draft, encoding="utf-8", xml_declaration=True)
