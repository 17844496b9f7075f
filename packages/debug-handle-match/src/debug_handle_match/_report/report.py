"""The public `Report`, and its JSON form."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .._errors import InputError, blaming
from .._source import Place
from . import html, text
from .findings import KINDS, Layer, Row, Unmatched
from .script import Script

_FORMAT, _VERSION = "debug-handle-match", 1


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `compare` or `compare_dump`. Print it to see the culprit and a table."""

    backend: str
    rows: tuple[Row, ...]
    unmatched: tuple[Unmatched, ...] = ()
    notes: tuple[str, ...] = ()
    #: The relative L2 error of the outputs, gradients or written state, whichever is largest,
    #: against the user's own eager run.
    output_error: float | None = None
    #: In half precision, the same error of eager and of the backend, against a float64 run.
    float64_errors: tuple[float, float] | None = None
    #: What the verdict leaves out, in sentences.
    unchecked: tuple[str, ...] = ()
    #: What `reproduce` writes, or the reason why it can't.
    script: Script | str | None = field(default=None, compare=False)
    #: If quantization has ruined the output, its layers, from the one that costs most.
    layers: tuple[Layer, ...] = ()

    @property
    def culprits(self) -> list[Row]:
        """The rows whose own error is over tolerance, in execution order.

        If quantization has ruined the output, the layer that costs it most comes first.
        """
        first = self.layers[0].name if self.layers else None
        return sorted((row for row in self.rows if row.culprit), key=lambda r: first not in r.nodes)

    @property
    def ranked(self) -> list[Row]:
        """All rows, from the largest own error, which is the lowest SQNR, to the smallest."""
        return sorted(self.rows, key=lambda row: -row.own_error)

    def assert_close(self) -> None:
        """Raise an `AssertionError` that names the culprits, if there are any."""
        __tracebackhide__ = True
        if self.culprits:
            raise AssertionError(str(self))

    def reproduce(self, path: str | os.PathLike[str]) -> None:
        """Write a script that needs only torch, and raises for as long as a culprit is wrong."""
        if not isinstance(self.script, Script):
            lacking = "the report has no values for it, as after a crash or when loaded from JSON"
            reason = self.script or (lacking if self.culprits else "the report has no culprit")
            raise InputError(f"there is nothing to reproduce: {reason}")
        with blaming(f"{path} can't be written"):
            self.script.write(Path(path))

    def table(self, limit: int | None = 10) -> str:
        """The culprits, then the `limit` rows of largest own error. None gives all, in order."""
        return text.render(self, limit)

    def to_html(self) -> str:
        """A page that needs no other file, with a plot of both errors along the graph."""
        return html.render(self)

    def to_json(self) -> str:
        content = {"format": _FORMAT, "version": _VERSION, **_plain(self)}
        return json.dumps(content, indent=1, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Read what `to_json` wrote, in this release or an earlier one."""
        with blaming("this is not a report of debug-handle-match"):
            content = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            if content["format"] != _FORMAT:
                raise ValueError(f"its format is {content['format']!r}")
            if content["version"] > _VERSION:
                raise InputError(
                    f"the report has format version {content['version']}, and this release reads"
                    f" up to {_VERSION}; upgrade debug-handle-match"
                )
            rows = [
                _load(
                    Row,
                    row,
                    places=tuple(_load(Place, where) for where in row["places"]),
                    error=float(row["error"]),
                    own_error=float(row["own_error"]),
                )
                for row in content["rows"]
            ]
            unmatched = [_load(Unmatched, entry) for entry in content["unmatched"]]
            error, exact = content.get("output_error"), content.get("float64_errors")
            report: Report = _load(
                cls,
                content,
                rows=rows,
                unmatched=unmatched,
                layers=list(map(_layer, content.get("layers", ()))),
                output_error=None if error is None else float(error),
                float64_errors=exact and list(map(float, exact)),
            )
            report.to_html()  # It reads every field, and fails on one of the wrong type.
            return report

    def __str__(self) -> str:
        return self.table()

    __repr__ = __str__


def _plain(value: Any) -> Any:
    """`value` in JSON's types. JSON has no infinity, and an annotation can hold anything."""
    if isinstance(value, Report | Row | Place | Unmatched | Layer):
        value = {name: getattr(value, name) for name in _stored(value)}
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    exact = isinstance(value, str | int | None) or (
        isinstance(value, float) and math.isfinite(value)
    )
    return value if exact else str(value)


def _stored(kind: Any) -> list[str]:
    return [member.name for member in dataclasses.fields(kind) if member.compare]


def _layer(content: dict[str, Any]) -> Layer:
    numbers = {name: float(content[name]) for name in ("sqnr", *KINDS)}
    return _load(Layer, content, place=_load(Place, content["place"]), **numbers)


def _load(kind: Any, content: dict[str, Any], **parsed: Any) -> Any:
    """Keys that a later release added are passed over, and those it lacks have defaults."""
    given = {name: value for name, value in (content | parsed).items() if name in _stored(kind)}
    return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in given.items()})
