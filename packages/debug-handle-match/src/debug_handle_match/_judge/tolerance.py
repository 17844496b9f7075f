"""How much error rounding can explain, given the ops and the dtypes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from .._errors import InputError
from .._graph import ops
from .._graph.model import Model
from .._hooks.programs import leaves
from .distance import finite, norm

_FLOAT32, _TF32 = torch.finfo(torch.float32).eps, 2.0**-10
# fmt: off
#: Ops that only move or select elements, and are neither views nor tagged as pointwise.
MOVES = {
    "adaptive_max_pool2d", "amax", "amin", "argmax", "argmin", "argsort", "cat", "concat",
    "constant_pad_nd", "copy", "embedding", "expand_copy", "fill", "flip", "gather", "getitem",
    "index", "index_copy", "index_select", "masked_fill", "max", "max_pool1d", "max_pool2d",
    "max_pool2d_with_indices", "max_pool3d", "min", "pad", "permute_copy", "repeat", "roll",
    "select_copy", "select_scatter", "slice_copy", "slice_scatter", "sort", "split_with_sizes_copy",
    "squeeze_copy", "stack", "_to_copy", "topk", "tril", "triu", "unsqueeze_copy", "view_copy",
    "where",
}
#: Ops that kernels compute through a term near 1, so that tiny results have an absolute error.
NEAR_ONE = {
    "acos", "acosh", "asinh", "atanh", "celu", "cos", "elu", "erf", "erfc", "expm1", "gelu", "glu",
    "hardsigmoid", "hardswish", "log", "log10", "log1p", "log2", "_log_softmax", "log_sigmoid",
    "log_softmax", "logit", "logsumexp", "mish", "selu", "sigmoid", "silu", "sin", "sinh",
    "softplus", "tanh",
}
#: Of those, the ones that multiply that error by their input.
_GATED = {"gelu", "mish", "silu"}
#: Ops that jump, although their results are floats.
_STEPS = {"ceil", "floor", "floor_divide", "fmod", "frac", "remainder", "round", "sign", "trunc"}
#: For a product of matrices, the argument whose last dimension is summed over.
_PRODUCTS = {"addmm": 1, "addmv": 1, "baddbmm": 1, "bmm": 0, "linear": 0, "matmul": 0, "mm": 0}
# fmt: on


@dataclass(frozen=True)
class Limits:
    """What the caller and the backend say about tolerances."""

    rtol: float | None = None
    atol: float | None = None
    min_sqnr: float = 12.0
    #: False if the backend may add up half values in half precision.
    accumulates_in_float32: bool = False

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol), ("min_sqnr", self.min_sqnr)):
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise InputError(f"{name} must be a number that is 0 or more, not {value!r}")


class Tolerance:
    """The rounding error to expect of a region of the reference."""

    def __init__(
        self,
        model: Model,
        nodes: list[Node],
        dtypes: Iterable[torch.dtype],
        limits: Limits,
        *,
        exact: bool,
    ) -> None:
        self._model, self.nodes, self._exact = model, nodes, exact
        formats = [torch.finfo(d) for d in dtypes if d.is_floating_point or d.is_complex]
        coarsest = max((f.eps for f in formats), default=_FLOAT32)
        self._tiny = max((f.tiny for f in formats), default=0.0)
        #: The step between half values. A fused kernel skips the rounding that exposure shows.
        self.storage = coarsest if coarsest > _FLOAT32 else 0.0
        self._narrow = 0.0 if limits.accumulates_in_float32 else self.storage
        self._working = min(coarsest, _FLOAT32)
        #: Whether an element's error follows its neighbours' size, as that of a sum does.
        self.spreads = not exact and any(terms(model, node) > 1 for node in nodes)
        #: The dimension, if there is one, along which results have weights and sizes of their own.
        self.channels = _channels(model, nodes[0]) if len(nodes) == 1 else None

    def arithmetic(self, node: Node) -> float:
        """The relative error of `node`'s own arithmetic."""
        root = math.sqrt(terms(self._model, node))
        return self._working * (32 + root) + self._narrow * (root - 1) / 2 + _shortened(node)

    def allowed(self, want: torch.Tensor) -> torch.Tensor:
        """The error allowed in each element, if the ops are well conditioned."""
        if self._exact:
            return want.new_zeros(())
        size = finite(want).abs_()
        if self.spreads:
            typical = size.new_tensor(_typical(size))
            if self.channels is not None:
                others = [dim for dim in range(size.dim()) if dim != self.channels]
                typical = typical.minimum(size.mean(others, keepdim=True) * 2)
            size += typical
        rtol = 2 * (self.storage + max(map(self.arithmetic, self.nodes)))
        near_one = any(ops.name(node) in NEAR_ONE for node in self.nodes)
        atol = self._tiny + near_one * (8 * self._working + self._narrow / 2)
        if size.numel() and any(ops.name(node) in _GATED for node in self.nodes):
            atol += self._working * max(size.max().item(), 32)  # A negative input leaves no trace.
        last = self.nodes[-1]
        if ops.dequantizes(last) and isinstance(step := last.args[1], float):
            atol += step  # Integer kernels round a borderline value either way.
        return size.mul_(rtol).add_(atol)

    def jitter(self, node: Node, value: torch.Tensor, *, given: bool, exact: bool) -> float:
        """How far an input of `node` may be from what the kernel saw, as a fraction.

        `given` is true of an input or weight, and `exact` also of a value that the runtime showed.
        """
        narrowed = torch.finfo(value.dtype).eps < self.storage
        rounded = self.storage if narrowed or not given else 0.0
        result = self._model.layouts.get(node)
        jumps = ops.name(node) in _STEPS or (result is not None and not result.is_floating_point())
        return rounded + (0.0 if jumps and exact else self.arithmetic(node))


def terms(model: Model, node: Node) -> int:
    """About how many terms `node` adds up for each element of its result."""
    name, pointwise = ops.name(node), torch.Tag.pointwise in getattr(node.target, "tags", ())
    inputs = [model.layouts[n] for n in node.all_input_nodes if n in model.layouts]
    if pointwise or name in MOVES or not inputs or ops.aliased(node):
        return 1
    if name in _PRODUCTS and (matrix := model.layouts.get(node.args[_PRODUCTS[name]])) is not None:  # type: ignore[arg-type]
        return max(matrix.shape[-1], 1)
    if name.endswith("_backward") and ("conv" in name or "norm" in name):
        # The gradient of a weight is a sum over all that the weight was applied to.
        return max(inputs[0].numel() // max(min(inputs[0].shape[1:2] + inputs[0].shape[-1:]), 1), 2)
    if name.startswith("conv") and len(inputs) > 1:
        is_transposed = "transpose" in name or ops.arguments(node).get("transposed")
        filters = inputs[1].shape[1 if is_transposed else 0]
        return max(inputs[1].numel() // max(filters, 1), 1)
    given = ops.arguments(node)
    if "batch_norm" in name and not given.get("training"):
        return 2
    if "norm" in name and "normalized_shape" not in given and inputs[0].dim() > 2:
        return inputs[0].numel() // max(min(inputs[0].shape[:2]), 1)
    result = model.layouts.get(node, inputs[0])
    return max(2, *(max(x.numel() // max(result.numel(), 1), *x.shape, 1) for x in inputs))


def _channels(model: Model, node: Node) -> int | None:
    name, result = ops.name(node), model.layouts.get(node)
    if result is None or result.dim() < 2 or result.is_complex():
        return None
    if name in ("linear", "addmm"):
        dim = result.dim() - 1
    elif name == "batch_norm" or (name.startswith("conv") and result.dim() > 3):
        dim = 1
    else:
        return None
    return dim if result.numel() >= 32 * result.shape[dim] else None  # Too few say nothing.


def _typical(size: torch.Tensor) -> float:
    """The root mean square, unless a few huge values, such as a mask's, would swamp it."""
    sample = size.flatten()[:: size.numel() // 4096 * 2 + 1]
    sample = sample[sample > 0]
    rms = norm(size) / math.sqrt(size.numel() or 1)
    return min(rms, 8 * sample.median().item()) if len(sample) else rms


def _shortened(node: Node) -> float:
    value = next((x for x in leaves(ops.producer(node).meta.get("val")) if x is not None), None)
    return shortened(ops.name(node), value) if isinstance(value, torch.Tensor) else 0.0


def shortened(name: str, value: torch.Tensor) -> float:
    """The error of a float32 product for which torch's settings allow fewer digits."""
    if value.dtype != torch.float32:
        return 0.0
    if name.startswith("conv"):
        library = torch.backends.cudnn.conv if value.is_cuda else torch.backends.mkldnn.conv  # type: ignore[attr-defined]
    elif name in _PRODUCTS or name == "einsum" or "scaled_dot_product" in name:
        library = torch.backends.cuda.matmul if value.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    else:
        return 0.0
    return {"tf32": _TF32, "bf16": 8 * _TF32}.get(library.fp32_precision, 0.0)
