"""The `debug-handle-match` command."""

import argparse
import contextlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import _files, backends
from ._compare import BUDGET, compare
from ._dump.dump import compare_dump
from ._errors import BackendError, InputError, blaming
from ._judge.tolerance import Limits
from ._report.report import Report
from ._report.text import printable

_EXITS = (
    "Exits with 0 if no op is at fault, 1 if one is, 2 for a bad argument or file, and 3 if the"
    " backend fails with no op to blame. A .pt2 or ETRecord file can hold pickles, which can run"
    " code: load only files that you trust."
)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    logging.disable(logging.WARNING)  # What torch and ExecuTorch say in passing buries the report.
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_destinations(options)
            report = options.command(options)
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
        with contextlib.suppress(BrokenPipeError):  # The reader, such as `head`, has had enough.
            print(report.table(None if options.all else 10), flush=True)
        for path, text in ((options.json, report.to_json), (options.html, report.to_html)):
            if path:
                with blaming(f"{path} can't be written"):
                    path.write_text(text(), encoding="utf-8")
    except (InputError, BackendError) as error:
        print(printable(f"debug-handle-match: {error}"), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 3
    finally:
        logging.disable(logging.NOTSET)
    return 1 if report.culprits else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="debug-handle-match",
        description="Name the op and the source line at which a lowered model goes wrong.",
        epilog=_EXITS,
    )
    parser.add_argument("--version", action="version", version=version("debug-handle-match"))
    commands = parser.add_subparsers(required=True, metavar="command")

    def command(name: str, run: Any, summary: str) -> Any:
        sub = commands.add_parser(name, help=summary, description=summary, epilog=_EXITS)
        sub.set_defaults(command=run)
        return sub.add_argument

    lower = command("compare", _compare, "run a saved program on a backend, and check each op")
    lower("model", type=Path, help="the reference, written by torch.export.save")
    lower("--backend", help=f"{', '.join(backends.names())} (default: xnnpack)")
    lower(
        "--candidate",
        type=Path,
        metavar="FILE",
        help="a rewritten or quantized .pt2 to run in its place, or a .pte or .onnx to check",
    )
    lower(
        "--memory-budget",
        type=_size,
        default=BUDGET,
        metavar="SIZE",
        help="the most intermediate values to hold at once, such as 500M (default: 4G)",
    )
    lower(
        "--min-sqnr",
        type=float,
        default=Limits.min_sqnr,
        metavar="DB",
        help="a quantized output or op under this is at fault (default: %(default)s)",
    )
    dump = command("dump", _dump, "check each op of a run that ExecuTorch logged on a device")
    dump("etrecord", type=Path, help="the ETRecord, saved when the model was lowered")
    dump("etdump", type=Path, help="the ETDump that the run wrote")
    dump("debug_buffer", type=Path, nargs="?", help="the debug buffer, which holds its tensors")
    dump("--method", default="forward", help="the method that was run (default: forward)")
    dump(
        "--run",
        type=int,
        metavar="N",
        help="which run of the method, from 0 (default: the first with these inputs)",
    )
    dump(
        "--no-check-origin",
        action="store_true",
        help="report values that look like those of other inputs or weights as faults",
    )
    for add in (lower, dump):
        add(
            "--inputs",
            type=Path,
            metavar="FILE",
            help="arguments in order or by name, as .npy, .npz or safetensors, or from torch.save"
            " (default: those saved with the model)",
        )
        add("--rtol", type=float, help="a fixed relative tolerance (default: by dtype and op)")
        add("--atol", type=float, help="a fixed absolute tolerance (default: by dtype and op)")
        add("--all", action="store_true", help="print every row, in execution order")
        add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
        add("--html", type=Path, metavar="FILE", help="also write the report as a page with a plot")
    shown = command("show", _show, "print a report that was saved with --json")
    shown("report", type=Path, help="the JSON file")
    shown("--all", action="store_true", help="print every row, in execution order")
    shown("--html", type=Path, metavar="FILE", help="also write the report as a page with a plot")
    parser.set_defaults(json=None)
    return parser


def _compare(options: argparse.Namespace) -> Report:
    if options.backend:
        backends.find(options.backend)  # A wrong name should not wait for a large model to load.
    return compare(
        options.model,
        options.inputs and _files.inputs(options.inputs),
        options.candidate,
        options.backend,
        rtol=options.rtol,
        atol=options.atol,
        min_sqnr=options.min_sqnr,
        memory_budget=options.memory_budget,
    )


def _dump(options: argparse.Namespace) -> Report:
    return compare_dump(
        options.etrecord,
        options.etdump,
        options.debug_buffer,
        args=options.inputs and _files.inputs(options.inputs),
        method=options.method,
        run=options.run,
        rtol=options.rtol,
        atol=options.atol,
        check_origin=not options.no_check_origin,
    )


def _show(options: argparse.Namespace) -> Report:
    try:
        return Report.from_json(options.report.read_bytes())
    except (OSError, InputError) as error:
        raise InputError(f"{options.report}: {error}") from error


def _check_destinations(options: argparse.Namespace) -> None:
    """Fail before the long run rather than after it, and never write over an input."""
    files = [os.path.realpath(x) for x in vars(options).values() if isinstance(x, Path)]
    for path in filter(None, (options.json, options.html)):
        if files.count(os.path.realpath(path)) > 1:
            raise InputError(f"{path} is named twice, and would be written over")
        if os.path.isdir(path) or not os.path.isdir(path.parent):
            raise InputError(
                f"{path} can't be written: it is a folder, or its folder does not exist"
            )


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500M or 2G")
    return int(float(found[1]) * 1024 ** ["", *"KMGT"].index(found[2]))
