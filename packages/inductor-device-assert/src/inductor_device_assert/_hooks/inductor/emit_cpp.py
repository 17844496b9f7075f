"""C++ that reads and writes the record: a few words of the wrapper's, passed by address."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.codegen.common import KernelArgs
from torch._inductor.codegen.cpp import CppTile2DKernel, CppVecKernel
from torch._inductor.codegen.cpp_utils import DTYPE_TO_CPP, INDEX_TYPE, CppCSEVariable, cexpr_index
from torch._inductor.utils import sympy_index_symbol, sympy_subs

from ..._capture.conditions import HALF, overflow_threshold
from ..._runtime import layout
from ..patches import Function, Patches
from . import host_code

_ARGUMENT = "record_address"
_LIMITS = [overflow_threshold(dtype) for dtype in (torch.float32, *HALF)]


def apply(patches: Patches) -> None:
    patches.wrap(KernelArgs, "cpp_argdefs", _argdefs)
    patches.wrap(CppCSEVariable, "update_on_args", _update_on_args)


def _argdefs(original: Function, args: Any, *a: Any, **k: Any) -> Any:
    definitions, call_args, types = original(args, *a, **k)
    if hasattr(args, "takes_record"):
        definitions.append(f"const {INDEX_TYPE} {_ARGUMENT}")
        call_args.append(host_code.cpu_record_address())
        types.append(f"const {INDEX_TYPE}")
    return definitions, call_args, types


def _record(kernel: Any, ctype: str) -> str:
    kernel.args.takes_record = True
    return f"reinterpret_cast<{ctype}*>({_ARGUMENT})"


def check(kernel: Any, _offset: Any, element: Any, ok: Any, values: list[Any], code: str) -> None:
    """The lines are written out: a call here would make the loop keep its vectors in memory."""
    if isinstance(kernel, CppTile2DKernel):
        element = kernel.transform_indexing(element)
    lane = sympy_index_symbol("lane")
    if isinstance(kernel, CppVecKernel):
        position = kernel.itervars[kernel.tiling_idx]
        element = sympy_subs(element, {position: position + lane})
    stores = "".join(
        f"words[{layout.VALUES + slot}] = {_word(value)}; " for slot, value in enumerate(values)
    )
    _when(
        kernel,
        ok,
        False,
        f"auto* words = {_record(kernel, 'std::atomic<int64_t>')}; "
        f"int64_t key = int64_t({code}) << {layout.INDEX_BITS} "
        f"| ({layout.LAST_INDEX} - {cexpr_index(kernel.rename_indexing(element))}); "
        f"if (key > words[{layout.FAILURE}]) {{ while (words[{layout.LOCK}].exchange(1)) {{}} "
        f"if (key > words[{layout.FAILURE}]) {{ words[{layout.FAILURE}] = key; {stores}}} "
        f"words[{layout.LOCK}] = 0; }}",
    )


def watch(kernel: Any, seen: Any, word: str) -> None:
    _when(kernel, seen, True, f"{_record(kernel, 'int64_t')}[{word}] = 1;", once=True)


def _in_lane(value: Any) -> str:
    if not value.is_vec:
        return str(value)
    if value.dtype == torch.bool:
        return f"{value}.is_masked(lane)"
    array = f"{DTYPE_TO_CPP[value.dtype]} all[decltype({value})::size()]"
    return f"[&] {{ {array}; {value}.store(all); return all[lane]; }}()"


def _word(value: Any) -> str:
    if value.dtype.is_floating_point:
        return f"c10::bit_cast<int64_t>(static_cast<double>({_in_lane(value)}))"
    return f"static_cast<int64_t>({_in_lane(value)})"


def _when(kernel: Any, flag: Any, value: bool, action: str, once: bool = False) -> None:
    """Run the action for each lane in which the flag has the value, or `once` for them all.

    One branch serves all of a loop body's checks. It need only be taken whenever one of them has
    something to do, so it tests less than they do: lanes that hold garbage are left in.
    """
    lanes = kernel.num_elems if isinstance(kernel, CppVecKernel) else 1
    mask = kernel._load_mask
    if once and flag.is_vec and mask is None and lanes == kernel.tiling_factor:
        code = f"if (!{flag}.all_zero()) {action}"
    else:
        holds = [*([_in_lane(mask)] if mask else []), f"{'' if value else '!'}{_in_lane(flag)}"]
        loop = f"for (int64_t lane = 0; lane < {cexpr_index(lanes)}; ++lane)"
        code = f'_Pragma("GCC unroll 1") {loop} if ({" && ".join(holds)}) {{ {action} }}'
    is_scoped = kernel.compute is kernel.loads  # Inside the lambda of a masked load.
    lines = kernel.compute if is_scoped else kernel.stores
    branch = vars(lines).setdefault("assert_branch", _Branch())
    branch.add(kernel, flag, value, code)
    lines._lines = [line for line in lines._lines if line is not branch.line]
    lines.writeline(branch.text(kernel))
    branch.line = lines._lines[-1]


@dataclass
class _Branch:
    line: Any = None
    body: list[str] = field(default_factory=list)
    tests: list[str] = field(default_factory=list)
    masks: list[str] = field(default_factory=list)
    """Vectors of flags that should all be true."""
    not_nan: list[str] = field(default_factory=list)
    finite: list[str] = field(default_factory=list)
    """Vectors that are added up and tested once: one instruction each, where a mask takes four."""

    def add(self, kernel: Any, flag: Any, value: bool, code: str) -> None:
        self.body.append(code)
        subject, test = getattr(flag, "subject", (None, None))
        if not flag.is_vec:
            self.tests.append(f"{'' if value else '!'}{flag}")
        elif (test, value) in (("nan", True), ("not nan", False)):
            self.not_nan.append(str(subject))
        elif (test, value) == ("finite", False):
            self.finite.append(str(subject))
        else:
            self.masks.append(f"{'~' if value else ''}{kernel._get_mask_cast(flag, torch.float)}")

    def text(self, kernel: Any) -> str:
        masks, tests, start = list(self.masks), list(self.tests), ""
        if self.not_nan:
            start = f"auto total = {' + '.join(self.not_nan)}; "
            masks.append(f"{kernel._get_mask_type(torch.float)}(total == total)")
        if masks:
            tests.append(f"!({' & '.join(masks)}).all_masked()")
        if self.finite:
            parts, count = self.finite, kernel._get_num_vectors(torch.float)
            if count > 1:  # A loop over half-precision values holds its floats in two registers.
                parts = [f"({vectors})[{n}]" for vectors in parts for n in range(count)]
            tests.append(f"({' + '.join(parts)}).has_inf_nan()")
        return f"if ({start}C10_UNLIKELY({' || '.join(tests)})) {{ {' '.join(self.body)} }}"


def _update_on_args(original: Function, result: Any, op: str, args: Any, kwargs: Any) -> None:
    """Follow `x != x`, `abs(x) < inf` and the like, for which `_Branch` has a faster test."""
    original(result, op, args, kwargs)
    first: Any = args[0] if args else None
    subject, test = getattr(first, "subject", (None, None))
    is_floats = getattr(first, "is_vec", False) and first.dtype == torch.float
    if is_floats and (op == "abs" or (op in ("ne", "eq") and first is args[1])):
        result.subject = first, {"abs": "abs", "ne": "nan", "eq": "not nan"}[op]
    elif op == "lt" and test == "abs" and (limit := getattr(args[1], "limit", None)):
        # A half-precision value overflows early. Scaled up, it overflows in float32 too.
        scale = f"decltype({subject})({2**128 * 1.001 / limit}f)"
        result.subject = (subject if limit == math.inf else f"{subject} * {scale}"), "finite"
    elif op == "logical_not" and test == "nan":
        result.subject = subject, "not nan"
    elif op == "constant" and first in _LIMITS:
        result.limit = first


def passed(kernel: Any, code: str) -> Any:
    line = f"*{_record(kernel, 'const int64_t')} >> {layout.INDEX_BITS} <= {code}"
    return kernel.cse.generate(kernel.loads, line, dtype=torch.bool)


def rounded(kernel: Any, x: Any, dtype: torch.dtype) -> Any:
    def cast(value: Any, target: torch.dtype) -> Any:
        # The comment hides the cast from the backend, which skips a round trip that it recognizes.
        line = kernel.get_to_dtype_expr(value, target, value.dtype) + " /* as stored */"
        result = kernel.cse.generate(kernel.compute, line, dtype=target)
        result.update_on_args("to_dtype", (value, target), {})
        return result

    return cast(x if x.dtype == dtype else cast(x, dtype), torch.float32)
