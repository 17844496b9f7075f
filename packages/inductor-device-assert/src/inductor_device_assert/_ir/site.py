"""What a check says and raises, and what a failure has to record for it."""

from __future__ import annotations

from dataclasses import dataclass, field

from .place import Place


@dataclass(frozen=True)
class Site:
    args: tuple[object, ...]
    """The exception's arguments: the message, or nothing. Each is a literal."""
    place: Place = field(default_factory=Place)
    kind: str = "AssertionError"
    """The builtin exception to raise."""
    waits: bool = True
    """False for `torch._assert_async`, which promises not to wait for the device."""

    values: dict[str, str] = field(default_factory=dict)
    """The dtypes, by name, of the values that a failure records for the message's fields."""
    texts: dict[str, str] = field(default_factory=dict)
    """The message's other fields."""
    shape: tuple[int | None, ...] | None = None
    """Of an elementwise test. A failure records each size that is None, after the values."""

    automatic: str = ""
    """For a check that nobody wrote, what it tests. Its failure is explained by a second run.

    "operand"   an index, a divisor or a probability
    "returned"  a result; "crossing" if the function goes on with it after a graph break
    "kept"      a value that is written to an input, chosen from, or leaves the checked modules
    "gradient"  a gradient
    """

    number: int | None = None
    """Set if Dynamo's frame takes the failure over: the check's number on its failure path."""
    is_outline: bool = False
    """Whether the real error depends on the call, so that `kind` and `args` only outline it."""
    intact_inputs: str = ""
    """Whether the inputs must be as they were before the call, for a second run.

    "wanted"     yes, unless the one write before the check is made in place, with no second run
    "needed"     yes, except for writes that the second run can repeat
    "untouched"  yes, with no exception
    """
