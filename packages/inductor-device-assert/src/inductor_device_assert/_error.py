"""The error that a failed check raises."""

from typing import Any


class DeviceAssertionError(AssertionError, RuntimeError):
    """A tensor assert failed in compiled code.

    Eager raises `AssertionError` and stock `torch.compile` raises `RuntimeError`; handlers
    written for either catch this. `str(error)` is the assert's message, and a note shows its line.
    """

    __module__ = "inductor_device_assert"

    filename: str | None = None
    """The file that holds the assert."""
    lineno: int | None = None
    """The assert's line."""
    module: str | None = None
    """The path of the submodule that was running, such as `layers.2.mlp`."""
    annotation: dict[Any, Any] | None = None
    """The `torch.fx.traceback.annotate` regions around the assert, merged."""
    index: tuple[int, ...] | None = None
    """The first element that failed, in row-major order, if the check is elementwise."""
    values: dict[str, Any] | None = None
    """The values at `index`, for `check`, a bad index and an op that made a NaN."""
    step: int | None = None
    """Inside `checked()`, how many optimizer steps came before the one that failed."""
    rank: int | None = None
    """The rank on which the check failed, when `torch.distributed` is initialized."""
