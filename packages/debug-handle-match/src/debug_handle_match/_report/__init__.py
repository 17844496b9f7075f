"""Verdicts become `rows` of a `report`, which is shown as `text` or `html`."""

from .report import Report, Row, Unmatched

__all__ = ["Report", "Row", "Unmatched"]
