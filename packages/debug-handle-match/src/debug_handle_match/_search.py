"""Catch a fault that exposure hides, as when it undoes the fusion that holds the bug."""

import bisect
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from ._distance import distance
from ._judge import Verdict
from ._probe import Probe
from ._replay import region
from .backends import Eager


def hidden_fault(probe: Probe) -> dict[Node, Verdict]:
    """Given that no exposed op is wrong, the smallest region that is wrong when left alone."""
    for seen in _plain_runs(probe):
        if wrong := _wrong_results(probe, seen):
            probe.bar.set_description("searching for a fault that exposure hides")
            return _narrow(probe) or wrong
    return {}


def _plain_runs(probe: Probe) -> Iterator[dict[Node, Any]]:
    # Outputs mean nothing without the random numbers behind them, and they don't show the buffers.
    if not probe.random:
        yield probe.run_untouched()
    if probe.random or probe.state:
        yield probe.run()


def _wrong_results(probe: Probe, seen: dict[Node, Any]) -> dict[Node, Verdict]:
    checked = probe.checked
    differ = [node for node in seen if node not in checked or distance(seen[node], checked[node])]
    verdicts = probe.judge(seen, differ)
    if lossy := [node for node in differ if node in probe.judge.quantized]:
        # Quantization noise builds up through a model, so its run in eager is the measure.
        usual = probe.judge(probe.run(backend=Eager()), lossy)
        for node in lossy:
            verdicts[node].wrong = verdicts[node].own_error > 2 * usual[node].own_error + 1e-3
    return {node: verdict for node, verdict in verdicts.items() if verdict.wrong}


def _narrow(probe: Probe) -> dict[Node, Verdict]:
    """Find the fewest values that must stay hidden for the fault to show, by bisection."""
    nodes = [node for node in probe.pairs if node not in probe.pinned]
    best: dict[Node, Verdict] = {}

    def shows(hidden: list[Node]) -> bool:
        nonlocal best
        inside = set(hidden)
        known = probe.pairs.keys() - inside
        readers = [
            node
            for node in probe.pairs
            if node in known and inside.intersection(region(probe.reference, node, known)[0])
        ]
        wrong = {n: v for n, v in probe.examine(readers, inside).items() if v.wrong}
        best = wrong or best
        return bool(wrong)

    end = bisect.bisect(range(len(nodes)), False, key=lambda i: shows(nodes[: i + 1])) + 1
    if end > len(nodes):
        return {}
    start = bisect.bisect(range(1, end), False, key=lambda i: not shows(nodes[i:end]))
    hidden = nodes[start:end]
    for node in hidden[1:-1][:8]:  # Ops of other branches may lie between the two ends.
        if shows(fewer := [other for other in hidden if other is not node]):
            hidden = fewer
    return best
