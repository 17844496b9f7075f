"""Measure what the layers cost, alone and together."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._errors import InputError, blaming
from .._graph.model import Model
from .._hooks.programs import map_tensors
from .._judge.distance import decibels, distance
from .._report.findings import KINDS, Layer
from .._source import place
from . import layers, sources
from .estimate import Costs, estimate, floats
from .layers import Source
from .plan import InFloat, Plan
from .simulation import Errors, Simulation
from .target import Heads, fewest

#: Is given the number of a batch and flat outputs, and the float model's.
Metric = Callable[[int, list[Any], list[Any]], float]

_RUINED = 10**-1.5
"""The noise at 15 dB."""
_ALL = 1e30
"""Stands for an infinite noise, of which there could be no shares."""
_NOTHING = 1e-11
"""Folding a norm or adding up in another order costs less than this."""


class Analysis:
    def __init__(
        self,
        reference: Model,
        candidate: sources.Quantized,
        batches: list[list[Any]],
        metric: Metric | None = None,
        higher_is_better: bool | None = None,
        ends: Sequence[Node] | None = None,
    ) -> None:
        """`ends` are the values to judge by, if those are not the outputs."""
        self._batches, self._metric = batches, metric
        self._layers = layers.group(*sources.find(reference, candidate))
        self._simulation = Simulation(reference, self._layers.needs, ends)
        self._sources = self._layers.needs.keys() - self._layers.repeats
        try:
            self._costs, self._expected = estimate(self._simulation, self._sources, batches)
        except RuntimeError:  # Some op has no gradient, so everything will be measured.
            self._costs, self._expected = defaultdict(float), list(self._outputs(()))
        if not (metric or floats(self._expected[0])):
            raise InputError("the model returns no floats, so pass a metric to judge it by")
        self._whole = self._measure(self._layers.needs)
        self._refuse_unless_faithful(candidate, Simulation(reference, self._layers.needs))
        self._float = self._score(self._expected)[1]
        if higher_is_better is None:
            # The quantized model may beat the float one by chance, but shuffled outputs won't.
            shuffled = self._score(map(_shuffled, self._expected))[1] if metric else -math.inf
            worse = (
                shuffled if abs(shuffled - self._float) > 1e-6 * abs(shuffled) else self._whole[1]
            )
            higher_is_better = not metric or self._float >= worse
        self._sign = 1 if higher_is_better else -1

    def plan(self) -> Plan:
        own = {h: [s for s in ss if s in self._sources] for h, ss in self._layers.sources.items()}
        for source in self._sources - {source for source, _ in self._costs}:
            self._costs |= self._measure_kinds(source)
        noise = {head: sum(self._parts(own[head]).values()) for head in own}
        noise = {head: cost for head, cost in noise.items() if not cost < _NOTHING}
        if not noise:
            raise InputError("nothing in the quantized model differs from the reference")
        scores: dict[Node, float] = {}
        # An estimate is too high where the model saturates, and a measured layer may then drop.
        while waiting := self._to_measure(noise, scores):
            for head in waiting:
                estimated, (noise[head], scores[head]) = noise[head], self._measure(own[head])
                for key in ((s, kind) for s in own[head] for kind in KINDS):
                    self._costs[key] *= min(noise[head], _ALL) / estimated
        if max(noise.values()) > 100 * max(self._whole[0], _NOTHING):
            raise InputError(
                "one layer by itself is far more wrong than the whole model, as after scales have"
                " been moved between layers. Pass the float model as it was just before quantizing"
            )
        order = sorted(noise, key=noise.__getitem__, reverse=True)
        if self._metric:
            order.sort(key=lambda head: self._sign * scores[head])
        elif self._whole[0] > _RUINED:
            order[: len(scores)] = self._in_context(order[: len(scores)])
        self._scores = scores
        return Plan(
            tuple(self._layer(head, own[head], noise[head], scores.get(head)) for head in order),
            decibels(self._whole[0] ** 0.5),
            self._whole[1] if self._metric else None,
            self._float if self._metric else None,
            self.reach,
        )

    def _to_measure(self, noise: dict[Node, float], done: Collection[Node]) -> list[Node]:
        """A metric has no gradient, and may care about any part of the output."""
        worst = sorted(noise, key=noise.__getitem__, reverse=True)
        count = None if self._metric else min(max(len(worst) // 10, 3), 10)
        return [head for head in worst[:count] if head not in done]

    def _in_context(self, worst: list[Node]) -> list[Node]:
        """Large errors don't add up, so sort by what each costs once the others are mended."""
        own = {head: set(self._layers.sources[head]) for head in worst}
        rest = set(self._layers.needs).difference(*own.values())
        return sorted(worst, key=lambda head: -self._measure(rest | own[head])[0])

    def _layer(self, head: Node, own: list[Source], noise: float, score: float | None) -> Layer:
        parts = self._parts(own)
        total = sum(parts.values()) or 1
        needed = frozenset().union(*(self._layers.needs[source] for source in own))
        return Layer(
            name=head.name,
            op=str(head.target),
            place=place(head),
            nodes=self._names(needed),
            modules=self._modules(needed),
            sqnr=decibels(noise**0.5),
            is_measured=score is not None,
            metric=score if self._metric else None,
            **{kind: part / total for kind, part in parts.items()},
        )

    def _parts(self, own: Iterable[Source]) -> dict[str, float]:
        return {
            kind: sum(min(_ALL, self._costs.get((s, kind), 0.0)) for s in own) for kind in KINDS
        }

    def _names(self, heads: Iterable[Node]) -> tuple[str, ...]:
        return tuple(n.name for n in sorted({n for h in heads for n in self._layers.nodes[h]}))

    def _modules(self, heads: Iterable[Node]) -> tuple[str, ...]:
        """Those that hold the weights. Another op's module may be a whole block."""
        found = self._layers.sources
        weighted = (
            h for h in sorted(heads) if any(type(s) is sources.Weights for s in found.get(h, ()))
        )
        return tuple(dict.fromkeys(place(head).module for head in weighted))

    def reach(self, target: float) -> InFloat:
        @functools.cache
        def score(heads: Heads) -> float:
            return self._measure(self._layers.active(heads))[1] if heads else self._whole[1]

        def suffices(heads: Heads) -> bool:
            return self._sign * score(heads) >= self._sign * target

        heads = Heads() if suffices(Heads()) else fewest(self._gains(), suffices)
        if not suffices(heads):
            raise InputError(f"{target} can't be reached: the float model has {score(heads):.4g}")
        others = set(self._modules(self._layers.sources)) - set(self._modules(heads))
        layers = tuple(head.name for head in sorted(heads))
        return InFloat(
            layers, self._names(heads), self._modules(heads), score(heads), frozenset(others)
        )

    def _gains(self) -> Mapping[Heads, float]:
        """Each source's share of the noise and of the metric's loss, by the heads that it needs."""
        gains: defaultdict[Heads, float] = defaultdict(float)
        for head, own in self._layers.sources.items():
            total = sum(self._parts(own).values()) or 1
            lost = self._sign * (self._float - self._scores.get(head, self._float))
            share = lost / (abs(self._float - self._whole[1]) or 1) if self._metric else 0
            share = share if 0 < share < math.inf else 0
            for source in own:
                cost = sum(self._parts([source]).values())
                gains[self._layers.needs[source]] += cost / self._whole[0] + share * cost / total
        return gains

    def _outputs(self, on: Collection[Source], visit: Any = None) -> Iterable[list[Any]]:
        for inputs in self._batches:
            with torch.no_grad(), blaming("the model fails on a batch"):
                outputs = self._simulation.run(inputs, on, visit)
            yield outputs

    def _measure(self, on: Collection[Source]) -> tuple[float, float]:
        return self._score(self._outputs(set(on)))

    def _measure_kinds(self, source: Source) -> Costs:
        found: Costs = defaultdict(float)
        for kind in KINDS[isinstance(source, sources.Quantizer) :]:

            def visit(_: Source, x: torch.Tensor, errors: Errors, kind: str = kind) -> torch.Tensor:
                return x + errors[kind] if kind in errors else x

            found[source, kind] = self._score(self._outputs({source}, visit))[0]
        return found

    def _score(self, outputs: Iterable[list[Any]]) -> tuple[float, float]:
        """The squared relative error, and the user's metric or else that in decibels."""
        noises, scores = [], []
        for number, (got, want) in enumerate(zip(outputs, self._expected, strict=True)):
            noises.append(_noise(got, want))
            scores.append(self._metric(number, got, want) if self._metric else 0.0)
        noise = statistics.fmean(noises)
        return noise, statistics.fmean(scores) if self._metric else decibels(noise**0.5)

    @torch.no_grad()
    def _refuse_unless_faithful(self, candidate: sources.Quantized, whole: Simulation) -> None:
        """With everything switched on, the simulation must be the quantized model."""
        with blaming("the quantized model fails on a batch"):
            real = candidate.run(self._batches[0])
        gap = _noise(whole.run(self._batches[0], self._layers.needs), real)
        if gap > 1e-8 and gap > _noise(real, whole.run(self._batches[0], ())) / 4:
            raise InputError(
                "the quantized model differs from the reference by more than quantization, or draws"
                " random numbers. Call eval() on both, and use compare() to find a difference"
            )


def _shuffled(outputs: list[Any]) -> list[Any]:
    def shuffle(x: torch.Tensor) -> torch.Tensor:
        order = torch.randperm(x.numel(), generator=torch.Generator().manual_seed(0))
        return x.flatten()[order].view(x.shape)

    return map_tensors(shuffle, outputs)


def _noise(got: list[Any], want: list[Any]) -> float:
    return sum(distance(a, b) ** 2 for a, b in zip(floats(got), floats(want), strict=False))
