"""Find the cause of a failure by running its calls a second time, with every op in view."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.utils.checkpoint import CheckpointFunction, checkpoint

from .._capture.second_run import WithoutDynamo
from .._install.patches import Function, Patches
from .._ir.site import Site
from .._runtime import threads
from .._runtime.deferred_block import OutsideAnyBlock
from .._runtime.failure import Failure
from .calls import Earlier, Recording, devices_in_use, this_thread
from .cause import Cause, find_cause, first_bad
from .floats import is_finite, is_inexact, tensors_in
from .tracer import Stopped, Tracer, Value

_NOT_AGAIN = (
    "It did not happen again when the same call ran op by op. Unless its inputs have changed "
    "since, that points to the compiler or the hardware"
)
_FROM_LATER = (
    "It came from code that ran after the model had returned, such as the loss. Put that code in "
    "a module or a compiled function to have its op named"
)
_MAYBE_LATER = f"It did not happen again in the model. {_FROM_LATER.replace('came', 'may come')}"


@threads.untraced
def diagnose(
    calls: Sequence[Recording], in_backward: bool, counts_infinity: bool, may_be_later: bool = False
) -> Cause | str:
    """The cause of a bad result or gradient of one of the calls, or else what is known.

    `may_be_later` tells that the NaN was seen only after other code had run.
    """
    why = _NOT_AGAIN if calls else "It came from code outside any module or compiled function"
    for backward in (False, True)[: 1 + in_backward]:
        for call in reversed(calls) if backward else calls:
            run = _SecondRun(call)
            buffers = call.step.with_first_buffers() if call.step else nullcontext()
            try:
                with buffers, _leaving_no_trace(run.tracer):
                    if cause := run.cause(backward, in_backward, counts_infinity):
                        return cause
                    run.doubt = _FROM_LATER if may_be_later else run.doubt
                    if run.doubt and backward == in_backward and (cause := run.infinite_result()):
                        return cause
            except (Exception, Stopped) as error:
                why = f"The call could not run again to find the cause: {error}".partition("\n")[0]
                if call.is_intact() and (cause := _bad_argument(call)):
                    return replace(cause, call=call)
            why = run.doubt if run.doubt and why is _NOT_AGAIN else why
    return why


def error_for(failure: Failure, found: Cause | str) -> BaseException:
    if isinstance(found, str):
        error = failure.error()
        error.add_note(f"  {found}.")
        vars(error)["has_cause"] = False
        return error
    place = found.place if found.place.filename else failure.site.place
    error = Failure(Site((found.message,), place), found.index, found.values).error()
    if found.note:
        error.add_note(f"  {found.note}")
    return error


@contextmanager
def _leaving_no_trace(tracer: Tracer) -> Iterator[None]:
    gpus = [device for device in devices_in_use() if device.type == "cuda"]
    with ExitStack() as stack:
        for context in (
            OutsideAnyBlock(),
            WithoutDynamo(),
            torch.random.fork_rng(gpus),
            torch.autograd.set_multithreading_enabled(False),
            warnings.catch_warnings(action="ignore"),
        ):
            stack.enter_context(context)
        stack.callback(setattr, this_thread, "is_rerunning", this_thread.is_rerunning)
        stack.callback(tracer.undo)
        stack.callback((patches := Patches()).undo)
        patches.wrap(CheckpointFunction, "apply", _not_reentrant)
        this_thread.is_rerunning = True
        yield


def _not_reentrant(original: Function, function: Function, keeps_rng: bool, *args: Any) -> Any:
    """A reentrant checkpoint's backward would add to the weights' gradients."""
    if not this_thread.is_rerunning:
        return original(function, keeps_rng, *args)
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=keeps_rng)


def _bad_argument(call: Recording) -> Cause | None:
    """This much can be found with no second run."""
    for name, x in zip(call.names(), call.args, strict=True):
        has_memory = type(x) is torch.Tensor and is_inexact(x) and x.untyped_storage().nbytes()
        if has_memory and not x.requires_grad and (found := first_bad(Value(x, 0), False)):
            return Cause(f"input `{name}` holds a NaN", call.place, found.index, None, True)
    return None


@threads.untraced
def explain(error: ValueError, calls: Sequence[Recording]) -> None:
    """`torch.distributions` refuses a NaN before it reaches any result. Add where it began."""
    is_new = not vars(error).get("is_explained")
    if is_new and "to satisfy the constraint" in str(error) and "nan" in str(error):
        vars(error)["is_explained"] = True
        if isinstance(found := diagnose(calls, False, False), Cause):
            cause = error_for(Failure(Site((found.message,))), found)
            error.add_note("\n".join([f"  {cause}", *getattr(cause, "__notes__", ())]))


class _SecondRun:
    """Of one call, after the earlier ones whose results it was given."""

    def __init__(self, call: Recording) -> None:
        self.tracer = Tracer(lambda: self._running.locate())
        self.doubt: str | None = None
        """Why the code after the call may be the cause."""
        self._call = self._running = call
        self._results: dict[Recording, list[Any]] = {}
        self._inputs: list[tuple[str, torch.Tensor]] = []

    def cause(self, backward: bool, is_training: bool, counts_infinity: bool) -> Cause | None:
        stopped, suspects = None, []
        try:
            results = self._forward(self._call, backward)
            if backward:
                results = self._backward(results)
            elif is_training:  # The others, such as a metric, may hold what they like.
                results = [results[number] for number in self._call.gradients] or results
            suspects = [self.tracer.value(x) for x in results if is_inexact(x)]
            stored = (self.tracer.value(x) for x in self._call.buffers() if is_inexact(x))
            suspects += (value for value in stored if value.key in self.tracer.writers)
        except Stopped as error:
            stopped = error
        except ValueError as error:  # As from `torch.distributions`, which tests its arguments.
            stopped, suspects = Stopped(error), self.tracer.compared[-1:]
        with torch.no_grad():
            if cause := self._first_cause(
                [*suspects, *self.tracer.kept], backward or counts_infinity
            ):
                return cause
        if stopped:
            raise stopped
        return None

    @torch.no_grad()
    def infinite_result(self) -> Cause | None:
        """Of which the loss may have made a NaN. A mask is not blamed."""
        results = [self.tracer.value(x) for x in self._results[self._call] if is_inexact(x)]
        causes = (self._first_cause([value], counts_infinity=True) for value in results)
        return next((cause for cause in causes if cause and not cause.is_mask), None)

    def _first_cause(self, suspects: list[Value], counts_infinity: bool) -> Cause | None:
        for counts in dict.fromkeys([False, counts_infinity]):
            for value in suspects:
                if element := first_bad(value, counts):
                    cause = find_cause(self.tracer, element, self._inputs)
                    place = cause.place if cause.place.filename else self._call.place
                    return replace(cause, place=place, call=self._call)
        return None

    def _forward(self, call: Recording, needs_gradient: bool) -> list[Any]:
        if call not in self._results:
            if obstacle := call.obstacle():
                raise Stopped(obstacle)
            args = [self._argument(x, needs_gradient) for x in call.args]
            named = [*zip(call.names(), args, strict=True)]
            if (root := call.root) is not None:
                named = [*root.named_parameters(), *root.named_buffers(), *named]
            self._inputs += [(f"input `{name}`", x) for name, x in named if is_inexact(x)]
            self._running = call
            self.tracer.seeds.starts |= call.starts
            with call.as_it_was(needs_gradient), self.tracer.names, self.tracer:
                self._results[call] = call.run(args)
        return self._results[call]

    def _argument(self, x: Any, needs_gradient: bool) -> Any:
        if isinstance(x, Earlier):
            return self._forward(x.call, needs_gradient)[x.number].reshape(x.shape)
        if not (torch.is_tensor(x) and not x.is_inference()):
            return x
        # `data` has a version of its own, so a backward pass that is pending on `x` is not refused.
        return x.data.requires_grad_(x.requires_grad and needs_gradient)

    def _backward(self, results: list[Any]) -> list[torch.Tensor]:
        ends, gradients = [], []
        for number, gradient in self._call.gradients.items():
            if gradient is None:
                self.doubt = self.doubt or _MAYBE_LATER
            elif not is_finite(gradient):
                gradient, self.doubt = None, _FROM_LATER
            if (end := results[number]).requires_grad:
                ends.append(end)
                made_up = (torch.rand_like(end) + 0.5) / end.numel() ** 0.5
                gradients.append(made_up if gradient is None else gradient)
        if not (leaves := _leaves(ends)):
            return []
        with self.tracer:
            return list(tensors_in(torch.autograd.grad(ends, leaves, gradients, allow_unused=True)))


def _leaves(ends: list[torch.Tensor]) -> list[torch.Tensor]:
    seen: dict[Node, None] = {}
    unvisited = [end.grad_fn for end in ends]
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            seen[node] = None
            unvisited += (earlier for earlier, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]
