"""Verdicts become the `rows` of a `report`, whose `findings` are shown as `text` or `html`."""
