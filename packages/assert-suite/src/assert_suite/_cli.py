"""The `assert-suite` command."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="assert-suite",
        description="Find the line at fault in a compiled or exported PyTorch model.",
    )
    parser.add_argument("--version", action="version", version=version("assert-suite"))
    commands = parser.add_subparsers(required=True, metavar="command")
    summary = "show each library on a small model, on a GPU if there is one"
    commands.add_parser("demo", help=summary, description=summary).set_defaults(run=_demo)
    parser.parse_args(argv).run()


def _demo() -> None:
    # They import torch, which `--help` need not.
    from . import _demo_asserts, _demo_match, _demo_metadata

    _demo_asserts.run()
    print()
    _demo_metadata.run()
    print()
    _demo_match.run()
