"""When a lowered PyTorch model gives wrong numbers, name the op and the line at fault."""

from . import backends
from ._compare import compare
from ._dump.dump import compare_dump
from ._errors import BackendError, InputError
from ._match import Matching, Pair, Unpaired, match
from ._propagate import propagate_handles
from ._report.findings import Layer, Operands, Row, Unmatched
from ._report.report import Report
from ._sensitivity.entry import sensitivity
from ._sensitivity.plan import InFloat, Plan
from ._source import Place

__all__ = [
    "BackendError",
    "InFloat",
    "InputError",
    "Layer",
    "Matching",
    "Operands",
    "Pair",
    "Place",
    "Plan",
    "Report",
    "Row",
    "Unmatched",
    "Unpaired",
    "backends",
    "compare",
    "compare_dump",
    "match",
    "propagate_handles",
    "sensitivity",
]
