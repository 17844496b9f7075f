"""What Dynamo traces in place of some functions, mostly torch's checks written as branches.

`default` is torch's message for a check that has none. It comes first even where it is not used,
because Dynamo looks into a call's first argument, and a `Scalar` does not survive that.
"""

import math
from typing import Any

from torch.distributions import constraints


def assert_(default: str, condition: object, message: object) -> None:
    if not condition:
        raise AssertionError(message)


def check_with(default: str, error_type: Any, cond: Any, message: object = None) -> None:
    # Only an arm with no branch of its own counts as plain formatting.
    text = default if message is None else message
    if callable(text):
        if not cond:
            raise error_type(str(text()))
    elif not cond:
        raise error_type(str(text))


def check_all_with(default: str, error_type: Any, cond: Any, message: Any = None) -> None:
    check_with(default, error_type, cond.all(), message)


def require_integer(default: str, number: float) -> None:
    """The errors of `int(number)`."""
    if math.isnan(number):
        raise ValueError("cannot convert float NaN to integer")
    if math.isinf(number):
        raise OverflowError("cannot convert float infinity to integer")


def is_dependent(constraint: object) -> bool:
    """Dynamo refuses to trace torch's, since a distribution's validation is what follows it."""
    return isinstance(constraint, type(constraints.dependent))
