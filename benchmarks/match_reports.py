"""Silently wrong results under torch.compile, taken from public reports.

The reports are by their authors on PyTorch's tracker. The reproductions are our own, and `ops` are
model-labelled: a language model chose them from each report and from narrowing it down.

Each one runs on the CPU, and shows when `torch.compile(f)(*args)` is compared with `f(*args)`. The
faulty op stands among healthy ones, so that naming it takes some work. Some of the functions write
to their arguments, so call `make` anew for each run.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F

Case = tuple[Callable[..., Any], tuple[Any, ...]]
Make = Callable[[], Case]
Phase = Literal["forward", "backward"]

VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")


@dataclass(frozen=True)
class Report:
    number: int
    summary: str
    versions: tuple[str, ...]  # Where it was seen to reproduce.
    phase: Phase  # "backward": the outputs are right, and a gradient is wrong.
    ops: tuple[str, ...]  # Any of these is a right answer to "which op is at fault".
    make: Make
    options: dict[str, Any] = field(default_factory=dict)  # Inductor's.

    @property
    def url(self) -> str:
        return f"https://github.com/pytorch/pytorch/issues/{self.number}"


REPORTS: list[Report] = []


def report(
    number: int, summary: str, *, versions: tuple[str, ...], phase: Phase, ops: tuple[str, ...]
) -> Callable[[Make], Make]:
    def register(make: Make) -> Make:
        def seeded() -> Case:
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)
                return make()

        REPORTS.append(Report(number, summary, versions, phase, ops, seeded))
        return seeded

    return register


def leaf(*shape: int) -> torch.Tensor:
    return torch.randn(shape, requires_grad=True)


@report(
    174073,
    "argmin of a transposed tensor that was updated in place counts in memory order",
    versions=("2.11", "2.12"),
    phase="forward",
    ops=("argmin",),
)
def argmin_of_transposed() -> Case:
    def f(x):
        x.mul_(0.5)
        x.sin_()
        a = x.t()
        b = a.argmin()
        c = b + 1
        return c * 3

    return f, (torch.randn(5, 7),)


@report(
    174891,
    "Adding a broadcast complex constant adds its real part to the imaginary one too",
    versions=("2.11",),
    phase="forward",
    ops=("add",),
)
def complex_broadcast_add() -> Case:
    def f(x, y):
        a = torch.sin(x)
        b = torch.complex(a, y)
        c = b + torch.ones(4, 1, dtype=torch.complex64)
        d = torch.abs(c)
        return d * 0.5

    return f, (torch.randn(4, 6), torch.randn(4, 6))


@report(
    175154,
    "Nearest interpolation resamples a dimension whose size does not change",
    versions=VERSIONS,
    phase="forward",
    ops=("interpolate", "upsample_nearest2d", "_unsafe_index"),
)
def nearest_of_unchanged_size() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a * 2
        c = F.interpolate(b, scale_factor=1.2, mode="nearest")
        d = torch.tanh(c)
        return d + 1

    return f, (torch.randn(2, 3, 4, 10),)


@report(
    175496,
    "softmax repeats an in-place division of an input that is also returned detached",
    versions=("2.11",),
    phase="forward",
    ops=("div_", "div", "copy_", "softmax", "_softmax"),
)
def softmax_after_division_in_place() -> Case:
    def f(x, y):
        a = torch.abs(y)
        b = a + 0.25
        x.div_(b)
        c = x.softmax(-1)
        d = torch.log1p(c)
        return d * 3, x.detach()

    return f, (torch.randn(2, 4, 4, 4).double(), torch.randn(4, 1, 1).double())


@report(
    183986,
    "index_add on an expanded tensor writes into the one row that all rows share",
    versions=("2.11", "2.12", "2.13"),
    phase="forward",
    ops=("index_add", "index_put"),
)
def index_add_on_expanded() -> Case:
    def f(x, weight, rows, updates):
        a = torch.sin(x)
        b = a @ weight
        c = b.expand(5, 8)
        d = c.index_add(0, rows, updates)
        e = torch.tanh(d)
        return e + 2

    return f, (torch.randn(1, 6), torch.randn(6, 8), torch.tensor([0, 3]), torch.randn(2, 8))


@report(
    184893,
    "The indices of a minimum over booleans point at true values",
    versions=("2.11", "2.12", "2.13"),
    phase="forward",
    ops=("min", "argmin"),
)
def minimum_of_booleans() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a > 0
        c = b.min(0).indices
        d = c + 1
        return d * 0.5

    return f, (torch.randn(9, 32),)


@report(
    185464,
    "multilabel_margin_loss counts the padding after a target's first -1",
    versions=("2.11", "2.12", "2.13"),
    phase="forward",
    ops=("multilabel_margin_loss", "multilabel_margin_loss_forward"),
)
def padded_labels() -> Case:
    def f(x, labels):
        a = torch.sin(x)
        b = a * 2
        c = F.multilabel_margin_loss(b, labels, reduction="none")
        d = torch.log1p(c)
        return d * 3

    return f, (torch.randn(2, 6), torch.tensor([[2, 0, -1, -1, -1, -1], [4, -1, -1, -1, -1, -1]]))


@report(
    189518,
    "cumsum of a constant tensor ignores its dtype argument",
    versions=("2.11", "2.12", "2.13"),
    phase="forward",
    ops=("cumsum",),
)
def cumsum_ignores_dtype() -> Case:
    def f(x):
        a = torch.sin(x)
        b = torch.full((4, 8), 1.5)
        c = b.cumsum(1, dtype=torch.int64)
        d = a * c
        return d + 1

    return f, (torch.randn(4, 8),)


@report(
    191499,
    "The minimum of 8-bit integers takes in the zeros that fill up a vector",
    versions=VERSIONS,
    phase="forward",
    ops=("amin", "min"),
)
def minimum_of_bytes() -> Case:
    def f(x):
        a = x | 1
        b = a + 3
        c = b.amin(1)
        d = c.float()
        return d * 0.5

    return f, (torch.randint(5, 100, (4, 18), dtype=torch.uint8),)


@report(
    192985,
    "torch.func.jvp differentiates an autograd.Function's forward and ignores its own rule",
    versions=("2.11", "2.12", "2.13", "2.14", "2.15"),
    phase="forward",
    ops=("autograd_function_apply", "apply", "round"),
)
def function_under_jvp() -> Case:
    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return torch.round(x)

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

        @staticmethod
        def jvp(ctx, tangent):
            return tangent

    def quantize(x):
        a = torch.sin(x)
        b = a * 4
        c = StraightThrough.apply(b)
        d = torch.cos(c)
        return d + x

    def f(x, direction):
        return torch.func.jvp(quantize, (x,), (direction,))[1]

    return f, (torch.randn(4, 9), torch.randn(4, 9))


@report(
    193751,
    "argmax over a reduction of a channels-last tensor counts in memory order",
    versions=("2.11", "2.12", "2.13", "2.14"),
    phase="forward",
    ops=("argmax",),
)
def argmax_of_channels_last() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a * 2
        c = b.sum(-1)
        d = c.argmax()
        e = d + 1
        return e * 3

    return f, (torch.randn(3, 5, 6, 8).contiguous(memory_format=torch.channels_last),)


@report(
    195320,
    "Attention fusion takes any permutation of the keys for a transposition",
    versions=("2.11", "2.12", "2.13", "2.14"),
    phase="forward",
    ops=("permute", "matmul", "bmm", "softmax", "_softmax", "scaled_dot_product_attention"),
)
def attention_with_permuted_keys() -> Case:
    def f(x, y, z):
        q = torch.sin(x)
        k = torch.cos(y)
        v = torch.tanh(z)
        a = k.permute(0, 2, 3, 1)
        b = q @ a
        c = b * 0.75
        d = c.softmax(-1)
        e = d @ v
        g = torch.sigmoid(e)
        return g - 1

    return f, tuple(torch.randn(1, 8, 8, 8) for _ in range(3))


@report(
    196211,
    "iter() of a half-used reversed iterator starts it again",
    versions=("2.11", "2.12"),
    phase="forward",
    ops=("iter", "reversed", "stack", "cat"),
)
def reversed_starts_again() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a * 2
        c = torch.cos(b)
        rest = reversed([a, b, c])
        last = next(rest)
        d = torch.stack(list(iter(rest)))
        e = d.sum(0)
        return e - last

    return f, (torch.randn(4, 8),)


@report(
    196596,
    "addmm with beta=0 lets through a NaN from the input that it should ignore",
    versions=("2.14", "2.15"),
    phase="forward",
    ops=("addmm",),
)
def addmm_ignored_input() -> Case:
    def f(unused, x, weight):
        a = torch.sin(x)
        b = a * 0.5
        c = torch.addmm(unused, b, weight, beta=0)
        d = torch.tanh(c)
        return d + 1

    return f, (torch.full((4,), torch.nan), torch.randn(1, 4), torch.randn(4, 4))


@report(
    197448,
    "fill_ through an expanded view leaves the wrong value in its base",
    versions=VERSIONS,
    phase="forward",
    ops=("fill_", "fill", "expand"),
)
def fill_through_expand() -> Case:
    def f(x, y):
        a = torch.sin(x)
        b = a * 2
        rows = b.expand(4, -1)
        rows.fill_(0.5)
        c = b + y
        return torch.tanh(c)

    return f, (torch.randn(8), torch.randn(8))


@report(
    197489,
    "A clone of a slice is removed although it starts at another storage offset",
    versions=("2.11", "2.12", "2.13", "2.14", "2.15"),
    phase="forward",
    ops=("clone", "as_strided"),
)
def clone_of_offset_slice() -> Case:
    def f(x, y):
        a = torch.sin(y)
        b = x[3:]
        c = b.clone()
        d = c.as_strided((4, 4), (2, 1), 0)
        e = d * a
        return e + 1

    return f, (torch.randn(20), torch.randn(4, 4))


@report(
    197893,
    "A division by one returns its input itself, which a later in-place op then spoils",
    versions=("2.14", "2.15", "2.16"),
    phase="forward",
    ops=("div", "truediv"),
)
def division_by_one() -> Case:
    def f(x, y):
        a = torch.sin(y)
        b = a + 2
        c = x / 1.0
        torch._dynamo.graph_break()
        c.mul_(b)
        d = c - x
        return torch.tanh(d)

    return f, (torch.randn(4, 8), torch.randn(4, 8))


@report(
    198031,
    "The clone that keeps a mutating custom op's source apart from its target is removed",
    versions=("2.11", "2.12", "2.13", "2.14"),
    phase="forward",
    ops=("clone", "shift_rows"),
)
def clone_before_custom_op() -> Case:
    @torch.library.custom_op("match_reports::shift_rows", mutates_args=("target",))
    def shift_rows(source: torch.Tensor, target: torch.Tensor) -> None:
        for row in range(1, len(source)):
            target[row] = source[row - 1]

    def f(history, x):
        a = torch.sin(x)
        b = a * 2
        c = history.clone()
        shift_rows(c, history)
        d = history + b
        return torch.tanh(d)

    return f, (torch.randn(5, 8), torch.randn(5, 8))


@report(
    198102,
    "A write through an unfold with gaps zeroes what lies in the gaps",
    versions=VERSIONS,
    phase="forward",
    ops=("unfold", "unfold_backward", "mul_"),
)
def write_through_unfold() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a + 2
        windows = b.unfold(1, 2, 4)
        windows.mul_(0.5)
        c = torch.tanh(b)
        return c - 1

    return f, (torch.randn(3, 10),)


@report(
    198131,
    "A copy between two inputs is made after its source has been updated",
    versions=("2.11", "2.12", "2.13", "2.14"),
    phase="forward",
    ops=("copy_", "copy", "setitem"),
)
def copy_then_update() -> Case:
    def f(previous, current, x):
        a = torch.sin(x)
        b = a * 2
        previous[0:, :] = current[0:, :]
        current.add_(b)
        c = torch.tanh(current)
        return c - 1, previous

    return f, (torch.randn(4, 8), torch.randn(4, 8), torch.randn(4, 8))


@report(
    198270,
    "After an indexed write, an input is overwritten while a flip of it is still being read",
    versions=("2.11", "2.12", "2.13", "2.14"),
    phase="forward",
    ops=("flip", "add_", "index_put_", "index_put", "copy_"),
)
def flip_after_indexed_write() -> Case:
    def f(state, x, rows):
        a = torch.sin(x)
        b = a * 2
        state[rows] = b
        c = state.flip(0)
        state.add_(c)
        d = torch.tanh(state)
        return d - 1

    return f, (torch.randn(6, 16), torch.randn(2, 16), torch.tensor([1, 3]))


@report(
    91468,
    "A hook put on an intermediate after a graph break does not see its gradient",
    versions=VERSIONS,
    phase="backward",
    ops=("register_hook",),
)
def hook_after_graph_break() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a * 2
        c = torch.tanh(b)
        torch._dynamo.graph_break()
        b.register_hook(lambda grad: None if grad is None else grad * 0.1)
        d = c + 1
        return torch.log1p(d)

    return f, (leaf(4, 9),)


@report(
    133491,
    "mark_dirty is ignored, so later users of the tensor bypass the autograd.Function's backward",
    versions=("2.11", "2.12"),
    phase="backward",
    ops=("autograd_function_apply", "apply", "mul_"),
)
def function_marks_dirty() -> Case:
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.mul_(3)

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    def f(x):
        a = torch.sin(x)
        b = a + 0.5
        Triple.apply(b)
        c = torch.tanh(b)
        return c - 1

    return f, (leaf(4, 9),)


@report(
    180164,
    "slice_scatter gives its base a wrong gradient when the incoming one is a broadcast",
    versions=("2.11",),
    phase="backward",
    ops=("slice_scatter", "slice_scatter_backward"),
)
def slice_scatter_then_sum() -> Case:
    def f(base, x):
        a = torch.sin(x)
        b = a * 1.5
        c = torch.slice_scatter(base, b, dim=1, start=0, end=4)
        d = c.sum(1)
        e = d * 0.25
        return torch.tanh(e)

    return f, (leaf(3, 10, 7), leaf(3, 4, 7))


@report(
    180642,
    "An autograd.Function that updates its result in place loses its gradient",
    versions=("2.11",),
    phase="backward",
    ops=("autograd_function_apply", "apply", "add_"),
)
def function_updates_its_result() -> Case:
    class Affine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x * 3
            out.add_(0.25)
            return out

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    def f(x):
        a = torch.cos(x)
        b = a - 0.5
        c = Affine.apply(b)
        d = torch.tanh(c)
        return d / 2

    return f, (leaf(4, 9),)


@report(
    182012,
    "Zeroing the diagonal of a broadcast gradient zeroes all of it",
    versions=("2.11", "2.12"),
    phase="backward",
    ops=("diagonal_scatter", "diagonal_scatter_backward"),
)
def diagonal_scatter_then_sum() -> Case:
    def f(base, x):
        a = torch.sin(x)
        b = a * 1.5
        c = torch.diagonal_scatter(base, b)
        d = c.sum()
        e = d * 0.05
        return torch.tanh(e)

    return f, (leaf(6, 6), leaf(6))


@report(
    183604,
    "An autograd.Function given one tensor twice passes on only one of its two gradients",
    versions=("2.11", "2.12"),
    phase="backward",
    ops=("autograd_function_apply", "apply"),
)
def function_given_one_tensor_twice() -> Case:
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, value, gate):
            opening = torch.sigmoid(gate)
            ctx.save_for_backward(value, opening)
            return value * opening

        @staticmethod
        def backward(ctx, grad):
            value, opening = ctx.saved_tensors
            return grad * opening, grad * value * opening * (1 - opening)

    def f(x):
        a = torch.cos(x)
        b = a + 0.5
        c = Gate.apply(b, b)
        d = torch.tanh(c)
        return d - 2

    return f, (leaf(4, 9),)


@report(
    186799,
    "Backward recomputes atan2 to other bits, and amin then cannot find its minimum",
    versions=VERSIONS,
    phase="backward",
    ops=("amin", "amin_backward", "atan2"),
)
def amin_of_recomputed() -> Case:
    def f(x, y):
        a = x * 2
        b = y + 0.5
        c = torch.atan2(a, b)
        d = c.amin(1)
        e = torch.sin(d)
        return e + 1

    return f, (leaf(32, 5), leaf(32, 5))


@report(
    197888,
    "The backward of adaptive_max_pool3d reads channels-last indices as if they were contiguous",
    versions=("2.13", "2.14"),
    phase="backward",
    ops=("adaptive_max_pool3d", "adaptive_max_pool3d_backward"),
)
def channels_last_pool_indices() -> Case:
    def f(x):
        a = torch.sin(x)
        b = a * 2
        c = F.adaptive_max_pool3d(b, 2)
        d = torch.tanh(c)
        return d + 1

    x = torch.randn(2, 3, 4, 6, 8).contiguous(memory_format=torch.channels_last_3d)
    return f, (x.requires_grad_(),)


@report(
    198119,
    "The gradient of a pooling window that overhangs the input is divided by the whole kernel",
    versions=VERSIONS,
    phase="backward",
    ops=("avg_pool2d", "avg_pool2d_backward"),
)
def overhanging_window() -> Case:
    def f(x, gain):
        a = x * gain
        b = torch.tanh(a)
        c = F.avg_pool2d(b, 3, stride=2, ceil_mode=True)
        d = torch.sin(c)
        return d + 0.5

    return f, (leaf(2, 3, 8, 10), leaf(3, 1, 1))
