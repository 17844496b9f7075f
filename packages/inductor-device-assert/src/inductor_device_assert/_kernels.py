"""Triton functions that generated kernels call. `layout` describes the words that they write."""

import triton
import triton.language as tl

from ._runtime import layout

LOCK = tl.constexpr(layout.LOCK)
MAILBOX = tl.constexpr(layout.MAILBOX)
CLOCK = tl.constexpr(layout.CLOCK)
CALLS = tl.constexpr(layout.CALLS)
VALUES = tl.constexpr(layout.VALUES)
POSTED_TIME = tl.constexpr(layout.POSTED_TIME)
POSTED_CALLS = tl.constexpr(layout.POSTED_CALLS)
INDEX_BITS = tl.constexpr(layout.INDEX_BITS)
LAST_INDEX = tl.constexpr(layout.LAST_INDEX)
LATCH = tl.constexpr(layout.LATCH)
LEAST = tl.constexpr(-(1 << 63))


@triton.jit
def _gather(flags: tl.tensor) -> None:
    """Open a PTX scope in which the predicate `seen` says whether this thread holds a true flag.

    That takes one instruction an element. Triton's own reductions add shuffles and shared memory.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred seen; mov.pred seen, 0; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1
    )
    tl.inline_asm_elementwise(
        "setp.ne.or.u32 seen, $1, 0, seen; mov.u32 $0, 0;",
        "=r,r",
        [flags.to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def in_block(flags: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Whether any flag is true. All that a passing check pays for is this."""
    if PTX:
        _gather(flags)
        found = tl.inline_asm_elementwise(
            "bar.red.or.pred seen, 0, seen; selp.u32 $0, 1, 0, seen; }",
            "=r",
            [],
            tl.int32,
            False,
            1,
        )
    else:
        found = tl.max(flags.to(tl.int32))
    return found != 0


@triton.jit
def flag(word: tl.tensor, flags: tl.tensor, PTX: tl.constexpr) -> None:
    """Set the word if any flag is true."""
    if PTX:
        _gather(flags)
        tl.inline_asm_elementwise(
            "@seen st.global.u64 [$1], 1; mov.u32 $0, 0; }",
            "=r,l",
            [word.to(tl.int64)],
            tl.int32,
            False,
            1,
        )
    else:
        tl.store(word + tl.zeros(flags.shape, tl.int32), 1, mask=tl.where(flags, 1, 0) != 0)


@triton.jit
def fail(
    record: tl.tensor, code: tl.tensor, bad: tl.tensor, index: tl.tensor, values: tl.tuple
) -> None:
    """Record the first bad element, unless an earlier one has been."""
    bad, index = tl.broadcast(bad, index)
    first = tl.min(tl.where(bad, index, index.dtype.get_int_max_value()))
    key = tl.cast(code, tl.int64) << INDEX_BITS | LAST_INDEX - first.to(tl.int64)
    earlier = tl.atomic_max(record, key)
    if len(values) > 0:  # noqa: SIM102
        if key > earlier:
            while tl.atomic_xchg(record + LOCK, 1) != 0:
                pass
            if tl.atomic_max(record, key) == key:
                for slot in tl.static_range(len(values)):
                    value, is_first = tl.broadcast(values[slot], bad & (index == first))
                    if value.dtype.is_floating():
                        value = value.to(tl.float64).to(tl.int64, bitcast=True)
                    # A masked store would change the value's layout, which crashes some compilers.
                    word = tl.max(tl.where(is_first, value.to(tl.int64), LEAST))
                    tl.store(record + VALUES + slot, word)
            tl.debug_barrier()
            tl.atomic_xchg(record + LOCK, 0)


@triton.jit
def fail_each(record: tl.tensor, code: tl.tensor, bad: tl.tensor, index: tl.tensor) -> None:
    """For a kernel so small that a barrier would take longer. `tl.atomic_max` would add one."""
    key = tl.cast(code, tl.int64) << INDEX_BITS | LAST_INDEX - index.to(tl.int64)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $1, 0; @p red.global.max.s64 [$2], $3; mov.u32 $0, 0; }",
        "=r,r,l,l",
        [bad.to(tl.int32), record.to(tl.int64), key],
        tl.int32,
        False,
        1,
    )


@triton.jit
def passed(record: tl.tensor, code: tl.tensor) -> tl.tensor:
    """Whether all the checks before `code` have passed."""
    return tl.load(record) >> INDEX_BITS <= code


@triton.jit
def report(
    record: tl.tensor,
    code: tl.constexpr,
    ENDS_CALL: tl.constexpr,
    FLAGS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Post a new failure of a check before `code`. With no mailbox, return its code, to trap on."""
    key, trap = tl.load(record), tl.cast(0, tl.int64)
    failed = key >> INDEX_BITS
    is_new = (failed > code) & (key < LATCH)
    for start in range(0, COUNT, 128):
        at = start + tl.arange(0, 128)
        flags = tl.load(record + FLAGS + at, mask=at < COUNT)
        tl.store(record + FLAGS + COUNT + at, flags, mask=at < tl.where(is_new, COUNT, 0))
        if ENDS_CALL:
            tl.store(record + FLAGS + at, 0, mask=at < COUNT)
    if is_new:
        tl.debug_barrier()  # Every thread has read the word that is about to change.
        address = tl.load(record + MAILBOX)
        if address != 0:
            mailbox = address.to(tl.pointer_type(tl.int64))
            clock = tl.load(record + CLOCK).to(tl.pointer_type(tl.int64))
            tl.store(mailbox + POSTED_TIME, tl.atomic_add(clock, 1))
            tl.store(mailbox, failed)
            tl.store(record, key | LATCH)
        else:
            trap = failed
    if ENDS_CALL:
        address, calls = tl.load(record + MAILBOX), tl.load(record + CALLS) + 1
        if (key == 0) & (address != 0):
            tl.store(record + CALLS, calls)
            tl.store(address.to(tl.pointer_type(tl.int64)) + POSTED_CALLS, calls)
    return trap
