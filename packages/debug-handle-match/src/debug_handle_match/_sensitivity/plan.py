"""The result of `sensitivity`."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn
from torch.fx import Node

from .._errors import InputError
from .._report import html
from .._report.findings import KINDS, Layer
from .._report.text import aligned


@dataclass(frozen=True)
class InFloat:
    """Layers to leave in float, with filters for the quantizers."""

    layers: tuple[str, ...]
    nodes: tuple[str, ...]
    modules: tuple[str, ...]
    #: The SQNR in dB or the user's metric, on the batches, with those layers in float.
    score: float
    _quantized: frozenset[str] = field(repr=False)

    def quantizes_node(self, node: Node) -> bool:
        """For a pt2e quantizer's `set_filter_function`."""
        return node.name not in self.nodes

    def quantizes_module(self, module: nn.Module, path: str) -> bool:
        """For the `filter_fn` of torchao's `quantize_`."""
        return path in self._quantized


@dataclass(frozen=True, repr=False)
class Plan:
    """Print it to see the layers that cost most."""

    #: From the layer that costs the output most to the one that costs least.
    ranked: tuple[Layer, ...]
    #: The SQNR of the quantized model's output, in dB.
    sqnr: float
    #: The user's metric of the quantized model, and of the float one.
    metric: float | None
    float_metric: float | None
    _reach: Callable[[float], InFloat] = field(compare=False)

    def reach(self, target: float) -> InFloat:
        """The fewest layers to leave in float for this SQNR, or this value of the metric."""
        if not isinstance(target, numbers.Real) or math.isnan(target):
            raise InputError(f"target must be a number, not {target!r}")
        return self._reach(target)

    def headline(self) -> str:
        line = f"The output has an SQNR of {self.sqnr:.1f} dB, from {len(self.ranked)} layers."
        if self.metric is None:
            return line
        return f"{line} The metric is {self.metric:.4g}, and {self.float_metric:.4g} in float."

    def table(self, limit: int | None = 10) -> str:
        """The `limit` layers that cost most. `~` marks an estimate."""
        has_metric = self.metric is not None
        rows = [("layer", *["metric"] * has_metric, "alone, dB", *KINDS, "source")]
        for layer in self.ranked[:limit]:
            metric = [f"{layer.metric:.4g}"] if has_metric else []
            sqnr = f"{'' if layer.is_measured else '~'}{layer.sqnr:.1f}"
            shares = (f"{getattr(layer, kind):.0%}" for kind in KINDS)
            rows.append((layer.name, *metric, sqnr, *shares, str(layer.place)))
        more = [f"and {rest} more"] if (rest := len(self.ranked) + 1 - len(rows)) else []
        sides = "<" + ">" * (len(rows[0]) - 2) + "<"
        return "\n".join([self.headline(), "", *aligned(rows, sides), *more])

    def to_html(self) -> str:
        """A page that needs no other file, with a plot of what each layer costs."""
        return html.render_layers(self.headline(), self.ranked)

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__
