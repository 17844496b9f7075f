"""Tell which method each run in a dump ran, and what its buffers held when it began."""

import contextlib

import torch
from torch.fx import Node

from .._errors import InputError
from .._graph import ops
from . import origin
from .etdump import Run
from .events import Events
from .method import Method, Reading, State, same

#: Runs whose first ops are this near to the reference's all had the given inputs.
_ROUNDING = 1e-6


class History:
    def __init__(self, method: Method, runs: list[Run]) -> None:
        self._method, self._runs = method, runs
        self._methods = [method]
        for name in method.siblings:
            with contextlib.suppress(InputError):  # It may use ops that are not registered here.
                self._methods.append(Method(method.etrecord, name))
        self._given = [method.reference.values[node] for node in method.reference.inputs]
        #: Each run, read as one of the method that it ran, or None if there is no such method.
        self._readings = [self._identify(run) for run in runs]

    def choose(self, number: int | None) -> tuple[Reading, list[str]]:
        """The method's run of that `number`, or with the bound inputs, and notes on it."""
        method = self._method
        own = {i: r for i, r in enumerate(self._readings) if r and r.method is method}
        if not own:
            raise InputError(self._absence())
        order = list(own)
        if number is None:
            number = order.index(self._with_inputs(own))
        elif not -len(own) <= number < len(own):
            raise InputError(
                f"there is no run {number}: the ETDump has {len(own)} of {method.name}"
            )
        reading = own[order[number]]
        self._restore(order[number], reading)
        if method.buffers:  # Outputs of a delegate that are told apart by value depend on them.
            reading = Reading(method, reading.events)
        notes = []
        if len(own) > 1:
            notes.append(
                f"This is run {number % len(own)} of the runs 0 to {len(own) - 1} of {method.name}."
                " Pass run or --run for another."
            )
        if not (run := reading.events.run).finished:
            notes.append(f"The run failed at instruction {max(run.ran, default=0)}.")
        return reading, notes

    def _identify(self, run: Run) -> Reading | None:
        """Go by the instructions, and where methods share those, by the values."""
        fitting = []
        for method in self._methods:
            if not origin.difference(events := Events(method.record, method.edge, run)):
                self._guess_inputs(method, events)
                fitting.append(Reading(method, events))
        best = fitting[0] if fitting else None
        for rival in fitting[1:]:  # In doubt, it is the method that was asked for.
            best = rival if best and _is_nearer(rival, best) else best
        model = self._method.reference
        model.values |= zip(model.inputs, self._given, strict=True)
        return best

    def _guess_inputs(self, method: Method, events: Events) -> None:
        """Bind what a delegate logged, or else the given inputs, or else zeros."""
        model, program = method.reference, method.record.reference
        state = program.constants | program.state_dict
        model.values |= {node: state[s.target] for node, s in model.specs.items() if s.target}
        taken: set[int] = set()
        for node, theirs in zip(model.inputs, method.edge.inputs, strict=True):
            like, index = node.meta.get("val"), model.inputs.index(node)
            given = self._given[index : index + 1]
            if not ops.is_tensor(node):
                model.values[node] = given[0] if given and method is self._method else like
                continue
            logged = events.delegate_inputs(theirs) or []
            # Of several logged inputs of one shape, the given one is the best guess.
            values = [x for x in logged if given and same(given[0], x)] + logged + given
            value = next((x for x in values if id(x) not in taken and _fits(node, x)), None)
            model.values[node] = _zeros(node) if value is None else value
            taken.add(id(value))

    def _with_inputs(self, own: dict[int, Reading]) -> int:
        """The run that comes nearest to having had the bound inputs, and of equals the first."""
        model, gaps = self._method.reference, {}
        for index, reading in own.items() if len(own) > 1 else ():
            self._restore(index, reading)
            logged = reading.logged_inputs()
            others = sum(not any(same(model.values[n], x) for x in logged[n]) for n in logged)
            gaps[index] = others + max(0.0, reading.gap(set(model.inputs) - logged.keys()))
            if gaps[index] < _ROUNDING:
                break
        return min(gaps or own, key=lambda index: gaps.get(index, 0))

    def _restore(self, index: int, reading: Reading) -> None:
        """Give the method's buffers the values that they had before the run."""
        method = self._method

        def gap(state: State) -> float:
            method.start_from(state)
            return max(_ROUNDING, reading.gap(method.buffers.values()))

        states = self._states(index) if method.buffers else [{}]
        method.start_from(min(states, key=gap) if len(states) > 1 else states[0])

    def _states(self, index: int) -> list[State]:
        """What the buffers may have held, since a dump tells neither of sharing nor of names."""
        method, loads = self._method, self._runs[index].loads
        # A dump that shows no loading has been restarted, and earlier runs are lost.
        own: State = {} if loads else dict.fromkeys(method.buffers)
        shared, reloaded = dict(own), False
        for reading in filter(None, self._readings[:index]):
            written = {name: x for name, x in reading.state.items() if name in method.buffers}
            if reading.method is method:
                own, reloaded = written, reading.events.run.loads < loads
            shared |= written
        states = [own, shared] if method.siblings else [own]
        return [*states, {}] if reloaded else states

    def _absence(self) -> str:
        method = self._method
        if found := sorted({reading.method.name for reading in self._readings if reading}):
            return f"the ETDump has no run of {method.name!r}, only of {found}. Name the method"
        reason = origin.difference(Events(method.record, method.edge, self._runs[-1]))
        return f"the ETDump is from another model than the ETRecord: {reason}"


def _is_nearer(first: Reading, second: Reading) -> bool:
    """Ops that read a weight but no input speak first, since the inputs are only a guess."""
    for is_sure in (True, False):
        a, b = (
            r.gap(r.method.reference.specs, but=r.method.reference.inputs if is_sure else ())
            for r in (first, second)
        )
        if abs(a - b) > max(min(a, b), _ROUNDING):
            return a < b
    return False


def _fits(node: Node, value: object) -> bool:
    like = node.meta["val"]
    return isinstance(value, torch.Tensor) and ops.alike(like, value) and like.dtype == value.dtype


def _zeros(node: Node) -> torch.Tensor:
    like = node.meta["val"]
    return torch.zeros([n if isinstance(n, int) else 1 for n in like.shape], dtype=like.dtype)
