"""The two ways in which a comparison can fail to give a report."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class InputError(ValueError):
    """An argument or a file can't be used. The message says why."""


class BackendError(RuntimeError):
    """The backend could not lower or run the program."""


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


def needing_executorch() -> AbstractContextManager[None]:
    return blaming("this needs ExecuTorch, which comes with the extra [executorch]")
