"""Where running Python frames are in their bytecode."""

from __future__ import annotations

import dis
import sys
from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType

from torch._dynamo.bytecode_transformation import cleaned_instructions

from .flow import Flow, is_branch

_PLUMBING = ("__torch_function__", "handle_torch_function", "__bool__")


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller() -> FrameType:
    return next(
        frame
        for frame in outwards(sys._getframe())
        if frame.f_code.co_name not in _PLUMBING
        and not frame.f_globals.get("__name__", "").startswith(__name__.partition(".")[0])
    )


@lru_cache(maxsize=256)
def flow_of(code: CodeType) -> Flow:
    return Flow(cleaned_instructions(code, safe=True))


@lru_cache(maxsize=256)
def _starts(code: CodeType) -> list[int]:
    """The offset of each instruction after the first. Its `EXTENDED_ARG`s are part of it."""
    pairs = pairwise(dis.get_instructions(code))
    return [now.offset for before, now in pairs if before.opname != "EXTENDED_ARG"]


def position(frame: FrameType) -> int:
    return bisect_right(_starts(frame.f_code), frame.f_lasti)


def branch_ahead(frame: FrameType, after_call: bool = False) -> int | None:
    flow, on_the_way = flow_of(frame.f_code), ["TO_BOOL"]
    if after_call:
        on_the_way += ["PRECALL", "CALL", "CALL_KW"]
    elif sys.version_info >= (3, 13):  # A comparison takes the truth of its own result.
        on_the_way.append("COMPARE_OP")
    at = flow.settle(position(frame), also=on_the_way)
    return at if is_branch(flow.instructions[at].opname) else None
