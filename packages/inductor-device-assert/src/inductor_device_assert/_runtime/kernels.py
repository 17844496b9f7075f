"""Triton functions that generated kernels call. `layout` describes the words that they write.

On NVIDIA, each thread tests its own elements in inline PTX, at one instruction an element. Triton's
reductions would add shuffles, shared memory and barriers. Each piece of PTX stands alone, because
the compiler may reorder, repeat or interleave them, as it does when it pipelines a loop.
"""

import triton
import triton.language as tl

from . import layout

LOCK = tl.constexpr(layout.LOCK)
STATUS = tl.constexpr(layout.STATUS)
MAILBOX = tl.constexpr(layout.MAILBOX)
SHARED = tl.constexpr(layout.SHARED)
TOKEN = tl.constexpr(layout.TOKEN)
CALLS = tl.constexpr(layout.CALLS)
COUNTER = tl.constexpr(layout.COUNTER)
VALUES = tl.constexpr(layout.VALUES)
ONE = tl.constexpr(layout.ONE)
RING_SHIFT = tl.constexpr(layout.RING_SHIFT)
INDEX_BITS = tl.constexpr(layout.INDEX_BITS)
LAST_INDEX = tl.constexpr(layout.LAST_INDEX)
LATCH = tl.constexpr(layout.LATCH)
LEAST = tl.constexpr(-(1 << 63))


@triton.constexpr_function
def _pack(elements: int, threads: int) -> int:
    """How many elements one piece of PTX takes. Triton pads with garbage if a thread has fewer."""
    return min(max(elements // threads, 1), 32)


@triton.constexpr_function
def _constraints(kinds: str, words: int, pack: int) -> str:
    """`pack` operands each: for the unused result, for `kinds`, and for some 64-bit `words`."""
    return ",".join([kind for kind in ["=r", *kinds, *"l" * words] for _ in range(pack)])


@triton.constexpr_function
def _if_any(pack: int, action: str) -> str:
    """PTX that acts if any element of the first argument is true."""
    tests = "".join([f"setp.ne.or.u32 p, ${pack + n}, 0, p; " for n in range(pack)])
    return f"{{ .reg .pred p; mov.pred p, 0; {tests}{action} }}"


@triton.constexpr_function
def _claim_ptx(record: str) -> str:
    """`_claim`, which leaves if the status is another call's."""
    status = f"[shared+{8 * layout.STATUS}]"
    return (
        f".reg .s64 shared, token; ld.global.s64 shared, [{record}+{8 * layout.SHARED}]; "
        f"setp.eq.s64 p, shared, 0; @p mov.s64 shared, {record}; "
        f"ld.global.s64 token, [{record}+{8 * layout.TOKEN}]; or.b64 token, token, {layout.ONE}; "
        f"ld.volatile.global.s64 old, {status}; setp.eq.s64 p, old, 0; "
        f"@p atom.global.cas.b64 old, {status}, 0, token; setp.eq.s64 mine, old, 0; "
        "setp.ne.and.s64 p, old, token, !mine; @p bra DONE; "
        f"ld.global.s64 old, [shared+{8 * layout.MAILBOX}]; setp.ne.and.s64 p, old, 0, mine; "
        "@p st.volatile.global.s64 [old], 1; "
    )


@triton.constexpr_function
def _fail_ptx(pack: int, bits: int, count: int) -> str:
    """The arguments are those that `fail_by_thread` passes, and end with `count` values."""
    bad, index, first_key, record, values = pack, 2 * pack, 3 * pack, 4 * pack, 5 * pack
    ptx = f"@!p bra DONE; .reg .u{bits} first; .reg .s64 key, old; .reg .pred mine; "
    ptx += _claim_ptx(f"${record}")
    ptx += "".join([f".reg .s64 value{slot}; " for slot in range(count)])
    # Find this thread's first bad element.
    ptx += f"mov.u{bits} first, -1; "
    for n in range(pack):
        ptx += f"setp.ne.u32 p, ${bad + n}, 0; setp.lt.and.u{bits} p, ${index + n}, first, p; "
        ptx += f"@p mov.u{bits} first, ${index + n}; "
        for slot in range(count):
            ptx += f"@p mov.s64 value{slot}, ${values + slot * pack + n}; "
    ptx += f"cvt.s64.u{bits} key, first; sub.s64 key, ${first_key}, key; "
    # Raise the word to its key. When a whole tensor is bad, a load spares most threads the atomic.
    load = f"ld.volatile.global.s64 old, [${record}]; "
    leave_if_beaten = "setp.le.s64 p, key, old; @p bra DONE; "
    ptx += f"{load}{leave_if_beaten}atom.global.max.s64 old, [${record}], key; "
    if count:
        # Write the values. The lock is released inside the loop, so a warp can't deadlock on it.
        lock = f"[${record}+{8 * layout.LOCK}]"
        ptx += f"{leave_if_beaten}RETRY: atom.acquire.gpu.global.exch.b64 old, {lock}, 1; "
        ptx += f"setp.eq.s64 mine, old, 0; {load}setp.eq.and.s64 p, key, old, mine; "
        for slot in range(count):
            ptx += f"@p st.global.s64 [${record}+{8 * (layout.VALUES + slot)}], value{slot}; "
        ptx += f"@mine st.release.gpu.global.s64 {lock}, 0; @!mine bra RETRY; "
    return _if_any(pack, ptx + "DONE:")


@triton.jit
def _as_word(value: tl.tensor) -> tl.tensor:
    if value.dtype.is_floating():
        value = value.to(tl.float64).to(tl.int64, bitcast=True)
    return value.to(tl.int64)


@triton.jit
def fail_by_thread(
    record: tl.tensor, code: tl.tensor, bad: tl.tensor, index: tl.tensor, values: tl.tuple
) -> None:
    """`fail` in PTX. A passing check pays for one branch, and ptxas moves the rest behind it."""
    bad, index = tl.broadcast(bad, index)
    PACK: tl.constexpr = _pack(bad.numel, tl.extra.cuda.num_threads())
    BITS: tl.constexpr = index.dtype.primitive_bitwidth
    first_key = tl.cast(code, tl.int64) << INDEX_BITS | LAST_INDEX
    operands = (bad.to(tl.int32), index, first_key, record.to(tl.int64))
    for slot in tl.static_range(len(values)):
        operands += (_as_word(values[slot]),)  # type: ignore[assignment]
    tl.inline_asm_elementwise(
        _fail_ptx(PACK, BITS, len(values)),
        _constraints("rrll" if BITS == 32 else "rlll", len(values), PACK),
        operands,
        tl.int32,
        False,
        PACK,
    )


@triton.jit
def in_block(flags: tl.tensor) -> tl.tensor:
    """Whether any flag is true. Where there is no PTX, this is all that a passing check runs."""
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _load(word: tl.tensor) -> tl.tensor:
    """Kept in the cache while weights stream past, so that two loads in a row cost little."""
    return tl.load(word, eviction_policy="evict_last")


@triton.jit
def _shared(record: tl.tensor) -> tl.tensor:
    """The words whose STATUS and MAILBOX the record uses."""
    address = _load(record + SHARED)
    return tl.where(address == 0, record.to(tl.int64), address).to(tl.pointer_type(tl.int64))


@triton.jit
def _claim(record: tl.tensor) -> tl.tensor:
    """Whether this call's is the first failure. If so, the host hears of it."""
    shared, token = _shared(record), tl.load(record + TOKEN) | ONE
    status = tl.atomic_cas(shared + STATUS, tl.zeros_like(token), token)
    mailbox = tl.load(shared + MAILBOX)
    if (status == 0) & (mailbox != 0):
        tl.store(mailbox.to(tl.pointer_type(tl.int64)), 1)
    return (status == 0) | (status == token)


@triton.jit
def fail(
    record: tl.tensor, code: tl.tensor, bad: tl.tensor, index: tl.tensor, values: tl.tuple
) -> None:
    """Record the first bad element, unless an earlier one has been."""
    bad, index = tl.broadcast(bad, index)
    first = tl.min(tl.where(bad, index, index.dtype.get_int_max_value()))
    key = tl.cast(code, tl.int64) << INDEX_BITS | LAST_INDEX - first.to(tl.int64)
    key = tl.where(_claim(record), key, 0)
    earlier = tl.atomic_max(record, key)
    if len(values) > 0:  # noqa: SIM102
        if key > earlier:
            while tl.atomic_xchg(record + LOCK, 1) != 0:
                pass
            if tl.atomic_max(record, key) == key:
                for slot in tl.static_range(len(values)):
                    value, is_first = tl.broadcast(values[slot], bad & (index == first))
                    # A masked store would change the value's layout, which crashes some compilers.
                    word = tl.max(tl.where(is_first, _as_word(value), LEAST))
                    tl.store(record + VALUES + slot, word)
            tl.debug_barrier()
            tl.atomic_xchg(record + LOCK, 0)


@triton.jit
def passed(record: tl.tensor, code: tl.tensor) -> tl.tensor:
    """Whether all the checks before `code` have passed, in this call and in the earlier ones."""
    status, token = _load(_shared(record) + STATUS), _load(record + TOKEN) | ONE
    return (status == 0) | ((status == token) & (_load(record) >> INDEX_BITS <= code))


@triton.jit
def report(record: tl.tensor, code: tl.constexpr, ENDS_CALL: tl.constexpr) -> tl.tensor:
    """With no mailbox, return the code of a failed check before `code`, to trap on."""
    shared, failed = _shared(record), tl.load(record) >> INDEX_BITS
    status, token = tl.load(shared + STATUS), tl.load(record + TOKEN) | ONE
    counter, calls = tl.load(record + COUNTER), tl.load(record + CALLS) + 1
    if ENDS_CALL:  # Calls that had no report may have failed in the ring's other records.
        is_new = (status != 0) & (status >> RING_SHIFT == token >> RING_SHIFT)
    else:
        is_new = (status == token) & (failed > code)
    tl.debug_barrier()  # Every thread has read the words that are about to change.
    if is_new:
        tl.store(shared + STATUS, status | LATCH)
    if ENDS_CALL:  # noqa: SIM102
        if (status == 0) & (counter != 0) & (tl.load(record + SHARED) != 0):
            tl.store(record + CALLS, calls)
            tl.store(counter.to(tl.pointer_type(tl.int64)), calls)
    return tl.where((failed > code) & (tl.load(shared + MAILBOX) == 0), failed, 0)
