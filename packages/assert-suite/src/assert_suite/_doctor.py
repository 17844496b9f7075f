"""`assert-suite doctor`: what is installed, what is switched on, and whether it works.

The examinations run in other processes, so one that crashes is a finding like any other.
"""

from __future__ import annotations

import multiprocessing
import platform
import re
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from importlib import metadata
from typing import Any

from . import _examinations

FORMAT = 1
_LIBRARIES = ("inductor-device-assert", "fx-meta-propagate", "debug-handle-match")
_REQUIRED = ("assert-suite", *_LIBRARIES, "torch")
_OPTIONAL = ("triton", "executorch")
_TORCH = range(11, 17)


@dataclass
class Finding:
    section: str
    name: str
    ok: bool
    detail: str


def examine() -> list[Finding]:
    with ThreadPoolExecutor() as threads:
        results = threads.map(_apart, _examinations.GROUPS)
        return [*_versions(), *(finding for found in results for finding in found)]


def _versions() -> list[Finding]:
    findings = [Finding("versions", "python", True, platform.python_version())]
    for name in (*_REQUIRED, *_OPTIONAL):
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            findings.append(Finding("versions", name, name in _OPTIONAL, "not installed"))
            continue
        is_tested = name != "torch" or version.startswith(tuple(f"2.{n}." for n in _TORCH))
        note = "" if is_tested else f", and only 2.{_TORCH[0]} to 2.{_TORCH[-1]} are tested"
        findings.append(Finding("versions", name, True, version + note))
    return findings


def _apart(group: dict[tuple[str, str], Callable[[], _examinations.Rows]]) -> list[Finding]:
    findings = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for (section, name), examination in group.items():
            try:
                rows = process.submit(_examinations.run, examination).result()
            except BrokenExecutor:
                rows = [("", False, "the process died")]
            findings += [Finding(section, part or name, ok, detail) for part, ok, detail in rows]
    return findings


def as_json(findings: list[Finding]) -> dict[str, Any]:
    ok = all(finding.ok for finding in findings)
    return {"format": FORMAT, "ok": ok, "findings": list(map(asdict, findings))}


def as_text(findings: list[Finding]) -> str:
    lines, width = [], max(len(finding.name) for finding in findings)
    for section in dict.fromkeys(finding.section for finding in findings):
        lines.append(section)
        lines += [
            f"  {'ok' if finding.ok else 'FAIL':<4}  {finding.name:<{width}}  {finding.detail}"
            for finding in findings
            if finding.section == section
        ]
    problems = sum(not finding.ok for finding in findings)
    lines.append(f"\n{problems} problem{'s' * (problems != 1)}")
    return "\n".join(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", line) for line in lines)
