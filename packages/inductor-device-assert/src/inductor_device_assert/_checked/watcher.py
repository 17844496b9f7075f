"""One `checked()` block: its steps, and what it does when one fails."""

from __future__ import annotations

import math
import weakref
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._guards import TracingContext

from .._ir.site import Site
from .._runtime import threads
from .._runtime.deferred_block import Block, OutsideAnyBlock, current_block
from .._runtime.failure import Failure
from .._runtime.optimizers import weights_of
from . import modules
from .calls import Recording, this_thread
from .diagnosis import diagnose, error_for, explain
from .floats import is_inexact, leaves, widened
from .range_check import require
from .rules import Range
from .selection import Selection, matches
from .steps import Step
from .world import World

MAX_FAILURES = 100


def is_plain_eager() -> bool:
    """False in compiled code, a second run, tracing, `vmap`, and backward."""
    thread = this_thread
    if thread.graph_call is not None or thread.is_rerunning or torch.compiler.is_compiling():
        return False
    is_in_backward = threads.in_backward() and not torch.is_grad_enabled()
    is_transformed = torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    return not (is_in_backward or is_transformed or TracingContext.try_get() or _is_faking())


def _is_faking() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))


class Watcher:
    """A `_runtime.deferred_block.Listener`."""

    def __init__(
        self,
        root: nn.Module | None,
        selection: Selection,
        group: Any,
        on_failure: Callable[[BaseException], object] | None,
        save_to: Path | None,
    ) -> None:
        self.root, self.selection = root, selection
        self._world = World() if group is None else None
        self._on_failure, self.goes_on = on_failure, on_failure is not None
        self._new_step = partial(
            Step, root=root, save_to=save_to, histories=weakref.WeakKeyDictionary()
        )
        self.step = self._new_step(0, is_first=True)
        self.is_stepping = False
        self.ends = 0
        """How often `end_step` has been called."""
        self._unconfirmed: deque[tuple[Step, threads.HostCopy]] = deque()
        """The steps that a device is to skip if they failed, with a copy of what it will go by."""
        self._last: Step | None = None
        """The step that has just ended. One backward pass may serve several optimizers."""
        self._has_last_failed = False
        self._optimizers: dict[int, Any] = {}
        """Those that have ended the last step."""
        self._hidden: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._advances = False
        self._failures: Counter[int | None] = Counter()
        """By optimizer, how many of its last steps have failed."""

    def covers(self, module: nn.Module | None) -> bool:
        if (patterns := self.selection.modules) is None:
            return True
        root = self.root or (this_thread.call and this_thread.call.root)
        path = modules.facts(root).paths.get(id(module)) if root is not None else None
        return any(matches(pattern, path) for pattern in patterns)

    def place_of(self, needs_gradient: bool) -> AbstractContextManager[Any]:
        """A call is part of a step, or else it raises by itself."""
        block = current_block()
        if this_thread.call is not None or block is None or block.listener is not self:
            return nullcontext()
        self.join_world(block)
        self.confirm(block)
        if needs_gradient or threads.in_backward() or self.is_stepping or self.step.has_started:
            return nullcontext()
        is_deferred = len(block.outer_groups) > len(_open.get())
        return nullcontext() if is_deferred or threads.may_be_capturing() else block.suspended()

    def join_world(self, block: Block) -> World | None:
        """Returns the world if that is the block's group, for want of another."""
        if self._world is None or len(block.outer_groups) > len(_open.get()):
            return None
        block.group = self._world.group()
        return block.group and self._world

    def run(self, call: Any, needs_gradient: bool, function: Any, args: Any, kwargs: Any) -> Any:
        """Make an outermost call."""
        with self._start(call, needs_gradient):
            this_thread.call = call
            try:
                results = function(*args, **kwargs)
            except ValueError as error:
                explain(error, [call])
                raise
            finally:
                this_thread.call = None
                self.step.call_ended()
            self._finish(call, needs_gradient, results)
        return results

    @threads.untraced
    def _start(self, call: Any, needs_gradient: bool) -> AbstractContextManager[Any]:
        place, module = self.place_of(needs_gradient), getattr(call, "module", None)
        step = call.step = self.step
        call.may_overflow = step.is_scaled and not needs_gradient
        if threads.in_backward() or (self.is_stepping and not needs_gradient):
            return place
        if needs_gradient:
            self._last = None
            if self._world and not step.has_started:
                self._world.start_step()
            if self._unconfirmed:  # If that step has failed, this one's writes are undone with it.
                self._unconfirmed[-1][0].call_started()
            for x in call.args:
                if getattr(x, "requires_grad", False) and x.is_leaf:
                    step.leaves[id(x)] = weakref.ref(x)
            step.add(call)
        may_write = step.has_started or (module is not None and module.training)
        if may_write and not threads.may_be_capturing():
            step.keep_buffers(module)
        return place

    @threads.untraced
    def _finish(self, call: Any, needs_gradient: bool, results: object) -> None:
        tested, call.tested = set(map(id, call.tested)), ()
        tensors = leaves(results)
        if needs_gradient:
            call.step.returned(call, tensors)
            # With no optimizer, nothing else would be tested before the block ends.
            is_alone = not (self._optimizers or call.step.is_scaled)
            tensors = [x for x in tensors if is_alone and getattr(x, "requires_grad", False)]
        if getattr(call, "is_model", False) and "nan" in self.selection.checks:
            limit = torch.finfo().max if "inf" in self.selection.checks else math.inf
            for x in tensors:
                if id(x) not in tested and type(x) is torch.Tensor and is_inexact(x) and x.numel():
                    x = (
                        torch.view_as_real(x.detach().resolve_conj())
                        if x.is_complex()
                        else widened(x)
                    )
                    limits = Range(torch.stack(x.aminmax()).float(), -limit, limit, 0.0)
                    require(limits, partial(self._result_error, call, call.step))

    def _result_error(self, call: Recording, step: Step, *_: object) -> BaseException:
        found = diagnose([call], False, "inf" in self.selection.checks)
        error = error_for(Failure(Site(("a result is not finite",), call.place)), found)
        return step.failed(error, found, call)

    def end_step(self, optimizer: Any, protect: Callable[[], torch.Tensor | None]) -> None:
        block = current_block()
        assert block is not None
        world = self.join_world(block)
        self.confirm(block)
        if world and not world.steps_together(optimizer):
            # The other ranks would take part in raising a failure that was found later.
            block.group, protect = None, block.raise_if_failed
        self.ends += 1
        self.is_stepping, optimizers = True, {id(optimizer): optimizer}
        if self._last is not None and id(optimizer) not in self._optimizers:
            step = self._last
            self._optimizers |= optimizers
            if self._has_last_failed:
                return self._skip(optimizer)
        else:
            # The others that shared the last backward pass are taken to share this one.
            optimizers = self._optimizers if id(optimizer) in self._optimizers else optimizers
            step, self._optimizers, self._advances = self.step, {id(optimizer): optimizer}, True
            step.optimizer, self._has_last_failed = id(optimizer), False
        try:
            step.end()
            if "nan" in self.selection.checks:
                step.test([w for each in optimizers.values() for w in weights_of(each)])
            flag = protect()
        except Exception as error:
            if error is not block.agreed or not self.goes_on:
                raise
            self._has_last_failed = True
            self._skip(optimizer)
            self.report(error, step)
        else:
            if flag is None:
                self._failures[step.optimizer] = 0
            else:
                self._unconfirmed.append((step, threads.HostCopy(flag)))
                step.restore_buffers_if(flag)
        finally:
            if step is self.step:
                self._last, self.step = step, self._new_step(step.number)
        return None

    def capture_step(self, optimizer: Any, step: Any) -> Step:
        if step is None:
            step, self.step = self.step, self._new_step(self.step.number)
        if "nan" in self.selection.checks:
            step.end()
            step.test(weights_of(optimizer))
        return step

    def replay_step(self, step: Any, replay: Callable[[], None]) -> None:
        """This waits: the next batch will overwrite the one that a second run needs."""
        block = current_block()
        assert block is not None
        self.confirm(block)
        step.renew(self.step.number)
        own, self.step = self.step, step
        try:
            replay()
            block.raise_if_failed()
            self._failures[step.optimizer] = 0
        except Exception as error:
            if error is not block.agreed or not self.goes_on:
                raise
            self.report(error, step)
        finally:
            self.step = own
            own.number += 1

    def _skip(self, optimizer: Any) -> None:
        """A hook can't stop an optimizer, but one leaves alone a weight that has no gradient."""
        for weight in weights_of(optimizer):
            if weight.grad is not None:
                self._hidden.append((weight, weight.grad))
                weight.grad = None

    def after_step(self) -> None:
        while self._hidden:
            weight, gradient = self._hidden.pop()
            weight.grad = gradient.detach().zero_()
        self.step.number += self._advances
        self.is_stepping = self._advances = False

    def confirm(self, block: Block) -> None:
        """Let go of the steps that have passed.

        To go on after a failure, the last step must be known before the next one starts: its
        failure would skip that too. The device has the optimizer's work to do meanwhile.
        """
        while self._unconfirmed and not threads.may_be_capturing():
            step, skipped = self._unconfirmed[0]
            may_report = self.goes_on and not self.is_stepping
            if (may_report or skipped.has_arrived) and not skipped.value():
                self._unconfirmed.popleft()
                self._failures[step.optimizer] = 0
            elif not may_report:
                return
            elif error := block.take_error():
                self._has_last_failed = True  # Another optimizer may be about to use its gradients.
                self.report(error, step)
            else:
                self._unconfirmed.clear()

    def report(self, error: BaseException, step: Step) -> None:
        self._failures[step.optimizer] += 1
        if self._on_failure is None:
            raise error
        if self._failures[step.optimizer] >= MAX_FAILURES:
            error.add_note(f"  {MAX_FAILURES} steps in a row have failed, so training can't go on")
            raise error
        with OutsideAnyBlock():
            self._on_failure(error)

    def test_last_gradients(self) -> None:
        """Those that no optimizer has been given."""
        step = self.step
        if step.calls and "nan" in self.selection.checks and not step.is_scaled:
            roots = {call.module for call in step.calls if hasattr(call, "module")}
            weights = [ref() for ref in step.leaves.values()]
            weights += (weight for root in roots for weight in root.parameters())
            step.end()
            step.test([weight for weight in weights if weight is not None])

    def _failed_steps(self) -> list[Step]:
        """The one that failed, and those that were skipped after it."""
        skipped = [step for step, flag in self._unconfirmed if flag.value()]
        return [*skipped, *([self._last] if self.is_stepping and self._last else []), self.step]

    def describe(self, error: BaseException) -> None:
        if vars(error).get("step") is None:
            self._failed_steps()[0].failed(error, None, None)

    def start_afresh(self) -> None:
        """In a forked process, where the parent's step is none of our business."""
        self._unconfirmed.clear()
        self._last, self.step = None, self._new_step(0)

    def rewind(self) -> None:
        for step in reversed(self._failed_steps()):
            step.restore_buffers()
        self._unconfirmed.clear()


skip_code(Watcher.run.__code__)

open_watchers: list[Watcher] = []
"""Those of all threads."""
_open: ContextVar[tuple[Watcher, ...]] = ContextVar("inductor_device_assert.checked", default=())
of_process: Watcher | None = None
"""With `INDUCTOR_DEVICE_ASSERT=checked`, the one for the threads that have none."""


def current() -> Watcher | None:
    if not open_watchers or this_thread.is_rerunning:
        return None
    if (own := _open.get()) and own[-1] in open_watchers:  # An asyncio task may outlive its own.
        return own[-1]
    block: Any = current_block()  # Backward's thread finds forward's block.
    return (block and block.listener) or of_process


def push(watcher: Watcher) -> None:
    open_watchers.append(watcher)
    _open.set((*_open.get(), watcher))


def pop(watcher: Watcher) -> None:
    open_watchers.remove(watcher)
    _open.set(tuple(other for other in _open.get() if other is not watcher))
