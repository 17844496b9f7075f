"""The Triton kernels of `range_check`."""

import torch
import triton
import triton.language as tl

from .._runtime import kernels, layout
from .rules import Range

BLOCK = tl.constexpr(1024)
CODE = tl.constexpr(layout.code(0))
END = tl.constexpr(layout.code(1))


@triton.jit(do_not_specialize=["count", "low", "high", "ignored", "safe"])
def _check(
    x_ptr: tl.tensor,
    harmless_ptr: tl.tensor,
    record: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    ignored: tl.tensor,
    safe: tl.tensor,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + index, index < count)
    bad = (index < count) & ~(((x >= low) & (x <= high)) | (x == ignored))
    tl.store(harmless_ptr + index, tl.where(bad, safe, x), index < count)
    if kernels.in_block(bad):
        kernels.fail(record, CODE, bad, index, (x, tl.zeros_like(index) + count))


@triton.jit(debug=True)
def _report(record: tl.tensor) -> None:
    trap = kernels.report(record, END, True)
    tl.device_assert(trap == 0, "an index, a probability or a gradient is out of range")


def check(limits: Range, record: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with its bad elements made harmless."""
    harmless = torch.empty_like(x := limits.tensor.contiguous())
    ignored = limits.low if limits.ignored is None else limits.ignored
    blocks = -(-x.numel() // BLOCK.value)
    _check[blocks,](x, harmless, record, x.numel(), limits.low, limits.high, ignored, limits.safe)
    return harmless


def report(record: torch.Tensor) -> None:
    _report[1,](record, num_warps=1)
