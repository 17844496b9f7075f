"""The `assert-suite` command."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="assert-suite",
        description="Find the line at fault in a compiled or exported PyTorch model.",
    )
    parser.add_argument("--version", action="version", version=version("assert-suite"))
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "show each library on a small model, on a GPU if there is one"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=_demo)
    summary = "list versions, hooks and settings that weaken a check, and test each library"
    epilog = "Exits with 1 if anything is wrong. Run it in the environment of your own program."
    doctor = commands.add_parser("doctor", help=summary, description=summary, epilog=epilog)
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.set_defaults(run=_doctor)
    options = parser.parse_args(argv)
    return options.run(options)


def _demo(options: argparse.Namespace) -> int:
    # They import torch, which `--help` need not.
    from . import _demo_asserts, _demo_match, _demo_metadata

    _demo_asserts.run()
    print()
    _demo_metadata.run()
    print()
    _demo_match.run()
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from ._doctor import as_json, as_text, examine

    findings = examine()
    print(json.dumps(as_json(findings), indent=2) if options.json else as_text(findings))
    return 0 if all(finding.ok for finding in findings) else 1
