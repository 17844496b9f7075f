"""Catch a fault that exposure hides, as when it undoes the fusion that holds the bug."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from torch.fx import Node

from .._graph.cut import shrink
from .._judge.distance import distance
from .._judge.judge import Verdict
from .._judge.replay import region
from .probe import Probe

HIDDEN = (
    "Only the untouched lowering is wrong: exposing a value hides the fault."
    " The culprit is the smallest region that was found to show it."
)
_WINDOW = 8


def hidden_fault(
    probe: Probe, exposed: Mapping[Node, Verdict], untouched: dict[Node, Any] | None
) -> dict[Node, Verdict]:
    """Given that no `exposed` op is wrong, the smallest region that is wrong when left alone."""
    for seen in _plain_runs(probe, untouched):
        checked = probe.checked
        differ = [n for n in seen if n not in checked or distance(seen[n], checked[n])]
        verdicts = probe.judge(seen, differ)
        worse = {
            n for n in differ if n in exposed and verdicts[n].error > 3 * exposed[n].error + 1e-3
        }
        # Quantization noise builds up through a model, so the exposed run is its only measure.
        wrong = {
            node: dataclasses.replace(verdict, wrong=True)
            for node, verdict in verdicts.items()
            if (node in worse if node in probe.judge.quantized else verdict.wrong)
        }
        if wrong or worse:
            probe.bar.set_description("searching for a fault that exposure hides")
            nodes = [node for node in probe.visible if node not in probe.pinned]
            # In half precision, the tolerance of a whole model can be too wide to convict.
            windows = [_windows(nodes, 0), _windows(nodes, _WINDOW // 2)]
            for hidden in [nodes, *windows] if wrong else windows:
                if found := _narrow(probe, hidden):
                    return found
        if wrong:
            return wrong
    return {}


def _plain_runs(probe: Probe, untouched: dict[Node, Any] | None) -> Iterator[dict[Node, Any]]:
    if untouched is not None:
        yield untouched
    if untouched is None or probe.state:  # Outputs don't show the buffers.
        yield probe.run()


def _windows(nodes: list[Node], offset: int) -> list[Node]:
    """The values that are read only within their own short run of ops."""
    window = {node: (index + offset) // _WINDOW for index, node in enumerate(nodes)}
    return [n for n in nodes if all(window.get(user, window[n]) == window[n] for user in n.users)]


def _narrow(probe: Probe, nodes: list[Node]) -> dict[Node, Verdict]:
    """Find the fewest of `nodes` that must stay hidden for a fault to show, by bisection."""
    best: dict[Node, Verdict] = {}

    def shows(hidden: list[Node]) -> bool:
        nonlocal best
        inside = set(hidden)
        known = probe.visible.keys() - inside
        readers = [
            node
            for node in probe.visible
            if node in known and inside.intersection(region(probe.reference, node, known)[0])
        ]
        wrong = {n: v for n, v in probe.examine(readers, inside).items() if v.wrong}
        best = wrong or best
        return bool(wrong)

    if not shows(nodes):
        return {}
    shrink(nodes, shows)
    return best
