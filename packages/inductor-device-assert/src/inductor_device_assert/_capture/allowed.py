"""The bytecode, builtins and ATen ops that are known to do nothing but compute a value.

To keep `assert a or b` in one graph, the graph computes `b` even where eager would skip it. Only
what is listed here may run that way. An omission costs a graph break, and never a wrong result.
"""

from __future__ import annotations

import builtins
import math
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from .._ir.hazards import is_hazard

aten = torch.ops.aten

_OPCODES = """
    BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_TUPLE CALL
    CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_KW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY
    COPY_FREE_VARS END_FOR EXTENDED_ARG FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER
    GET_ITER IS_OP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE LOAD_ASSERTION_ERROR LOAD_ATTR
    LOAD_CLOSURE LOAD_COMMON_CONSTANT LOAD_CONST LOAD_DEREF LOAD_GLOBAL LOAD_METHOD LOAD_SMALL_INT
    LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION NOP NOT_TAKEN POP_ITER POP_TOP PRECALL PUSH_NULL RESUME
    RETURN_CONST RETURN_GENERATOR RETURN_VALUE SET_FUNCTION_ATTRIBUTE SWAP TO_BOOL UNPACK_SEQUENCE
    YIELD_VALUE BUILD_MAP BUILD_CONST_KEY_MAP DICT_MERGE MAP_ADD UNPACK_EX STORE_DEREF
"""
_OPCODE_FAMILIES = ("JUMP_", "POP_JUMP_", "LOAD_FAST", "STORE_FAST", "UNARY_")

_BUILTINS = """
    abs all any ascii bool callable dict enumerate float format getattr hasattr int isinstance
    issubclass iter len list max min next range repr reversed round slice sorted str
    sum super tuple type zip
"""
BUILTINS = [getattr(builtins, name) for name in _BUILTINS.split()]
"""These have no effect, except that some use up an iterator."""

METHODS = {"get", "items", "keys", "values", "format", "count", "index", "numel", "fromkeys"}
"""Of Python's containers and strings."""

# Most ops are allowed by a tag. These have none that tells, in some of the supported releases.
_OPS = """
    _assert_tensor_metadata _is_all_true _is_any_true all aminmax any argmax argmin count_nonzero
    cummax cummin cumprod dot equal isin linalg_vector_norm logsumexp max mean median min mv norm
    prod sort std sum var addmv baddbmm bucketize histc
    kthvalue logcumsumexp _logcumsumexp mode nanmedian nansum searchsorted std_mean var_mean
"""
_TAGS = {getattr(torch.Tag, name, None) for name in ("pointwise", "reduction", "core", "view_copy")}


def only_evaluates(opname: str) -> bool:
    return opname in _OPCODES.split() or opname.startswith(_OPCODE_FAMILIES)


def is_reading_method(name: str) -> bool:
    """Whether an attribute of a tensor is one that leaves the tensor as it is."""
    changes = name.endswith("_") or name.startswith(("register_", "retain_", "record_", "backward"))
    return hasattr(torch.Tensor, name) and not changes


def is_math(function: object) -> bool:
    """Whether this is one of math's functions, or one of torch's that return a new tensor."""
    name = getattr(function, "__name__", "_").removeprefix("linalg_")
    homes = (math, torch._C._VariableFunctions, torch.nn.functional, torch.linalg)
    return not name.endswith("_") and any(getattr(home, name, None) == function for home in homes)


class OnlyAllowedOps(TorchDispatchMode):
    """Around one call, refuses any op that is not allowed. Ops may write to their temporaries."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        writes_own = "out" not in kwargs and any(made is args[0] for made in self._made if args)
        is_safe = not is_hazard(op, args, kwargs) and (writes_own or not op._schema.is_mutable)
        if is_safe and (writes_own or _is_listed(op)):
            result = op(*args, **kwargs)
        elif is_safe and op in decomposition_table:
            with self:
                decomposition_table[op](*args, **kwargs)
            result = op(*args, **kwargs)
        else:
            raise NotImplementedError(f"{op} can't run in code that eager may skip")
        if not op.is_view:
            self._made.append(result)
        return result


def _is_listed(op: OpOverload) -> bool:
    name = op.overloadpacket.__name__
    if op.namespace != "aten" or "_norm_" in name.removeprefix("linalg_"):
        return op.namespace in ("prim", "prims")
    return op.is_view or not _TAGS.isdisjoint(op.tags) or name in _OPS.split()
