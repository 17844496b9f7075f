"""Where the running Python frames are in their bytecode, for `export`."""

from __future__ import annotations

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FrameType

from torch._dynamo.bytecode_transformation import cleaned_instructions

from .._capture.flow import Flow, is_branch
from .dynamo.catching import catches, handlers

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
        and not frame.f_globals.get("__name__", "").startswith(__package__)
    )


@lru_cache(maxsize=256)
def _flow(code: CodeType) -> tuple[Flow, list[int]]:
    offsets = [i.offset for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
    return Flow(cleaned_instructions(code, safe=True)), offsets


def position(frame: FrameType) -> tuple[Flow, int]:
    flow, offsets = _flow(frame.f_code)
    return flow, sum(offset <= frame.f_lasti for offset in offsets) - 1


def branch_ahead(frame: FrameType, after_call: bool = False) -> int | None:
    flow, at = position(frame)
    on_the_way = ["TO_BOOL"]
    if after_call:
        on_the_way += ["PRECALL", "CALL", "CALL_KW"]
    elif sys.version_info >= (3, 13):  # A comparison takes the truth of its own result.
        on_the_way.append("COMPARE_OP")
    at = flow.settle(at, also=on_the_way)
    return at if is_branch(flow.instructions[at].opname) else None


def may_catch(innermost: FrameType, raised: type[BaseException] | None) -> bool:
    for frame in outwards(innermost):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.export"):
            return False
        if not module.startswith("torch."):
            flow, at = position(frame)
            starts = handlers(flow, flow.instructions[at])
            if any(catches(flow, frame.f_globals, start, (raised,)) for start in starts):
                return True
    return False
