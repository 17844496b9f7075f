"""The `assert-suite` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from importlib.metadata import version

from ._examinations import summary


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="assert-suite",
        description="Find the line at fault in a compiled or exported PyTorch model.",
    )
    parser.add_argument("--version", action="version", version=version("assert-suite"))
    commands = parser.add_subparsers(required=True, metavar="command")
    about = "show each library on a small model, on a GPU if there is one"
    commands.add_parser("demo", help=about, description=about).set_defaults(run=_demo)
    about = "list versions, hooks and settings that weaken a check, and test each library"
    epilog = "Exits with 1 if anything is wrong. Run it in the environment of your own program."
    doctor = commands.add_parser("doctor", help=about, description=about, epilog=epilog)
    doctor.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor.set_defaults(run=_doctor)
    options = parser.parse_args(argv)
    return options.run(options)


def _demo(options: argparse.Namespace) -> int:
    # They import torch, which `--help` need not.
    from . import _demo_asserts, _demo_checked, _demo_match, _demo_metadata

    try:
        for part in (_demo_asserts, _demo_checked, _demo_metadata, _demo_match):
            part.run()
            print()
    except Exception as error:  # No C++ compiler, say, or a library that is switched off.
        print(f"assert-suite: the demo stopped: {summary(error)}", file=sys.stderr)
        print("`assert-suite doctor` looks for the cause.", file=sys.stderr)
        return 1
    return 0


def _doctor(options: argparse.Namespace) -> int:
    from ._doctor import as_json, as_text, examine

    findings = examine()
    print(json.dumps(as_json(findings), indent=2) if options.json else as_text(findings))
    return 0 if all(finding.ok for finding in findings) else 1
