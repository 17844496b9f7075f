"""What a comparison found, apart from the ways to show it."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from .._judge.distance import decibels
from .._source import Place

KINDS = ("weights", "rounding", "clipping")


@dataclass(frozen=True, eq=False)
class Operands:
    """What a wrong op was given, by name, and what eager and the backend made of that."""

    inputs: dict[str, Any]
    expected: Any
    actual: Any


@dataclass(frozen=True)
class Row:
    """One op of the reference, or a region of ops whose inner values the runtime did not show."""

    #: The names of the reference's nodes, in execution order.
    nodes: tuple[str, ...]
    #: The operator; in a region, the one that does the most work.
    op: str
    #: The lines that the nodes came from, starting with that of `op`.
    places: tuple[Place, ...]
    #: The relative L2 distance from the reference's run. Infinite if a shape or a NaN differs.
    error: float
    #: The same, from the reference's op run on the runtime's own inputs.
    own_error: float
    #: Whether the own error is over tolerance.
    culprit: bool
    detail: str = ""
    #: "forward" or "backward".
    phase: str = "forward"
    #: For a culprit, the part of the compiler at fault, if that is known: "export", "dynamo",
    #: "aot_autograd", "decomposition", "inductor_pass" or "codegen".
    stage: str = ""
    #: The dtype and shape of its result, such as "float32[4, 8]".
    shape: str = ""
    #: For a culprit, its inputs and both results. JSON does not hold them.
    operands: Operands | None = field(default=None, compare=False, repr=False)

    @property
    def place(self) -> Place:
        return self.places[0] if self.places else Place()

    @property
    def source(self) -> str:
        """`path:line`, or "" if the program does not record it."""
        return f"{self.place.filename}:{self.place.lineno}" if self.place.filename else ""

    @property
    def module(self) -> str:
        return self.place.module

    @property
    def annotation(self) -> dict[str, Any]:
        return self.place.annotation

    @property
    def sqnr(self) -> float:
        """The own error as a ratio of signal to noise, in decibels."""
        return decibels(self.own_error)


@dataclass(frozen=True)
class Layer:
    """One op with its weights, and the quantizer of its output."""

    #: The name of the op's node in the reference, and its operator.
    name: str
    op: str
    place: Place
    #: The reference's nodes to leave in float, to undo this layer's loss. An activation is in float
    #: only if the ops on both sides of it are, so these may include the next layers.
    nodes: tuple[str, ...]
    #: The paths of the modules that hold those nodes' weights.
    modules: tuple[str, ...]
    #: The SQNR of the model's output in dB, if only this layer is quantized.
    sqnr: float
    #: Whether `sqnr` comes from such a run, and not from the gradient.
    is_measured: bool
    #: The user's metric in that run.
    metric: float | None
    #: The shares of its cost: from its weights, and from rounding and clipping its activations.
    weights: float
    rounding: float
    clipping: float

    @property
    def cause(self) -> str:
        """The largest of those shares, by name."""
        return max(KINDS, key=lambda kind: getattr(self, kind))


@dataclass(frozen=True)
class Unmatched:
    """Nodes of the reference, or else an event of the runtime, that have no row."""

    nodes: tuple[str, ...]
    reason: str
    event: str = ""


class Findings(Protocol):
    """What `text` and `html` read of a `Report`."""

    @property
    def backend(self) -> str: ...

    @property
    def rows(self) -> tuple[Row, ...]: ...

    @property
    def unmatched(self) -> tuple[Unmatched, ...]: ...

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def output_error(self) -> float | None: ...

    @property
    def float64_errors(self) -> tuple[float, float] | None: ...

    @property
    def unchecked(self) -> tuple[str, ...]: ...

    @property
    def layers(self) -> tuple[Layer, ...]: ...

    @property
    def culprits(self) -> list[Row]: ...

    @property
    def ranked(self) -> list[Row]: ...
