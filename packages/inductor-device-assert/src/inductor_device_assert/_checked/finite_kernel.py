"""One launch that reads many tensors, and fails if one holds a NaN or an infinity.

torch's `_foreach_norm` makes a tensor for each, which takes the host longer than the GPU.
"""

import functools
from array import array
from itertools import accumulate

import torch
import triton
import triton.language as tl

from .._runtime import kernels
from .._runtime.threads import current_stream
from .floats import dense
from .range_kernel import CODE

BLOCK = tl.constexpr(2048)
CHUNK = tl.constexpr(8 * 2048)
"""How many elements one program reads."""


@triton.jit(do_not_specialize=["count"])
def _check(like_ptr: tl.tensor, table: tl.tensor, record: tl.tensor, count: tl.tensor) -> None:
    """The table's rows are each tensor's address, size, and the end of its programs."""
    program, ends = tl.program_id(0), table + 2 * count
    number, last = count * 0, count - 1
    while number < last:
        middle = (number + last) // 2
        is_later = tl.load(ends + middle) <= program
        number, last = tl.where(is_later, middle + 1, number), tl.where(is_later, last, middle)
    size = tl.load(table + count + number)
    start = (program - tl.load(ends + number) + tl.cdiv(size, CHUNK)) * CHUNK
    address = tl.load(table + number)
    x_ptr, offsets = address.to(like_ptr.dtype) + start, tl.arange(0, BLOCK)
    bad = tl.zeros([BLOCK], tl.int1)
    if (address % 16 == 0) & (start + CHUNK <= size):
        whole_ptr = tl.multiple_of(x_ptr, 16)  # This lets each thread load 16 bytes at once.
        for at in tl.static_range(0, CHUNK, BLOCK):
            bad |= _is_bad(tl.load(whole_ptr + at + offsets))
    else:
        for at in range(0, tl.minimum(size - start, CHUNK).to(tl.int32), BLOCK):
            bad |= _is_bad(tl.load(x_ptr + at + offsets, start + at + offsets < size, 0.0))
    if kernels.in_block(bad):
        index = tl.zeros([1], tl.int64) + number
        kernels.fail(record, CODE, index == number, index, (index, index * 0 + count))


@triton.jit
def _is_bad(x: tl.tensor) -> tl.tensor:
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
    return ~(tl.abs(x) < float("inf"))


def check(tensors: list[torch.Tensor], record: torch.Tensor) -> None:
    """They have one dtype and GPU. A failure's index is the number of the first bad one."""
    if not all(map(torch.Tensor.is_contiguous, tensors)):
        tensors = [x if x.is_contiguous() else dense(x) for x in tensors]
    if tensors[0].itemsize == 1:  # Older GPUs can't load a float8.
        tensors = [x.bfloat16() for x in tensors]
    addresses, sizes = map(torch.Tensor.data_ptr, tensors), map(torch.Tensor.numel, tensors)
    device = tensors[0].device
    table, programs = _table(tuple(addresses), tuple(sizes), device, current_stream(device))
    _check[programs,](tensors[0], table, record, len(tensors))


@functools.lru_cache(maxsize=16)
def _table(
    addresses: tuple[int, ...], sizes: tuple[int, ...], device: torch.device, stream: int
) -> tuple[torch.Tensor, int]:
    """torch's allocator often gives a step's gradients the places that an earlier step's had."""
    rows = array("q", addresses) + _layout(sizes)
    table = torch.frombuffer(rows, dtype=torch.int64).pin_memory()
    return table.to(device, non_blocking=True), rows[-1]


@functools.lru_cache(maxsize=16)
def _layout(sizes: tuple[int, ...]) -> "array[int]":
    """The table's last two rows."""
    return array("q", [*sizes, *accumulate(-(-size // CHUNK.value) for size in sizes)])
