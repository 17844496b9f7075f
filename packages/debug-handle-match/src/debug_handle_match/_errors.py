"""The two ways in which a comparison can fail to give a report."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """An argument or a file can't be used. The message says why."""

    __module__ = "debug_handle_match"


class BackendError(RuntimeError):
    """The backend could not lower or run the program."""

    __module__ = "debug_handle_match"


class Crash(BackendError):
    """The process that ran the backend died, or ran out of time."""


def kind_of(error: BackendError | None) -> list[str]:
    """The type of what a backend raised. A crash has none, as an overrun may be wrong instead."""
    return [] if error is None or isinstance(error, Crash) else str(error).split(":")[:2]


def summary(error: BaseException) -> str:
    """One line about someone else's exception."""
    line = str(error).strip().partition("\n")[0][:400]
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


@contextmanager
def blaming(what: str, kind: type[Exception] = InputError) -> Iterator[None]:
    """Turn any failure in the block into one of ours, which starts with `what`."""
    try:
        yield
    except (InputError, BackendError):
        raise
    except Exception as error:
        raise kind(f"{what}: {summary(error)}") from error


@contextmanager
def needing(extra: str, otherwise: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        name = {"executorch": "ExecuTorch", "onnxruntime": "ONNX Runtime"}[extra]
        raise InputError(
            f"this needs {name}, which can't be imported ({summary(error)})."
            f" Install debug-handle-match with the extra [{extra}]{otherwise}"
        ) from None
