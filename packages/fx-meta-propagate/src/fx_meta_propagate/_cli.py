"""The `fx-meta-propagate` command."""

import argparse
import contextlib
import logging.handlers
import sys
import warnings
import zipfile
from collections.abc import Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING

from ._table import printable

if TYPE_CHECKING:
    from torch.export import ExportedProgram


class _Unreadable(Exception):
    """The file holds no program that we can audit."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fx-meta-propagate",
        description="Find the nodes of an exported program that have lost their source line.",
    )
    parser.add_argument("--version", action="version", version=version("fx-meta-propagate"))
    summary = "print coverage by module, and the nodes with no origin"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "audit",
        help=summary,
        description=summary,
        epilog="Exits with 1 if a node has no origin, and with 2 if the file can't be read."
        " Loading a program can run code, so audit only files that you trust.",
    )
    command.add_argument("file", help="a program written by torch.export.save")
    path = parser.parse_args(argv).file
    try:
        program = _load(path)
    except _Unreadable as error:
        print(printable(f"fx-meta-propagate: {path}: {error}"), file=sys.stderr)
        return 2

    from ._audit import audit

    report = audit(program)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with contextlib.suppress(BrokenPipeError):  # the reader, such as `head`, has had enough
        print(report, flush=True)
    return 1 if report else 0


def _load(path: str) -> "ExportedProgram":
    _check_archive(path)
    import torch

    # torch logs why it failed, tries an older format, and then raises an error about that one.
    logged = logging.handlers.BufferingHandler(capacity=100)
    logger = logging.getLogger("torch.export")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [logged], False
    try:
        with warnings.catch_warnings(action="ignore"), open(path, "rb") as file:
            return torch.export.load(file)
    except Exception as error:
        causes = (record.exc_info[1] for record in logged.buffer if record.exc_info)
        cause: BaseException = next(causes, None) or error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300] or type(cause).__name__
        raise _Unreadable(f"torch {torch.__version__} can't load it: {reason}") from error
    finally:
        logger.handlers, logger.propagate = before


def _check_archive(path: str) -> None:
    try:
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                raise _Unreadable("not a .pt2 archive")
            names = zipfile.ZipFile(file).namelist()
    except OSError as error:
        raise _Unreadable(error.strerror or str(error)) from error
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise _Unreadable("the archive is truncated or damaged") from error
    if not any(name.endswith(("models/model.json", "exported_program.json")) for name in names):
        raise _Unreadable("the archive holds no program written by torch.export.save")
