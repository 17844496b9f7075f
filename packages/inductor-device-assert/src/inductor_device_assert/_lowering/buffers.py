"""The nodes of Inductor's IR that checks lower to. A `code` is a check's, as in `layout`.

None of them holds data. Their names exist so that the scheduler can order them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V, ops
from torch.utils._sympy.functions import FloorDiv, ModularIndexing


def elementwise(
    x: ir.TensorBox, dtype: torch.dtype, function: Callable[[Any], Any]
) -> ir.TensorBox:
    load = x.make_loader()
    return ir.Pointwise.create(
        device=x.get_device(),
        dtype=dtype,
        inner_fn=lambda index: function(load(index)),
        ranges=list(x.get_size()),
    )


def _register(node: Any) -> None:
    node.name = V.graph.register_buffer(node)
    V.graph.register_operation(node)


class RecordWriter(ir.ComputedBuffer):
    """A pointwise buffer whose store is turned into an access to the record.

    To the scheduler it is ordinary, so it fuses with whatever makes or reads its inputs.
    """

    code: int

    @classmethod
    def create(
        cls, device: torch.device, size: Sequence[object], load: Callable[..., Any], code: int
    ) -> Any:
        data = ir.Pointwise(device=device, dtype=torch.bool, inner_fn=load, ranges=size)
        node = cls(name=None, layout=ir.FlexibleLayout(device, torch.bool, size), data=data)
        node.code = code
        _register(node)
        V.graph.never_reuse_buffers.add(node.get_name())  # Never allocated, so never freed.
        return node

    def should_allocate(self) -> bool:
        return False


class Check(RecordWriter):
    """Records `code` where an element is false, and the values of `shown` there."""

    shown: Sequence[Callable[..., Any]] = ()

    def get_store_function(self) -> Callable[..., None]:
        """The values go ahead of the flag, as stores to the same place."""
        store, indexer = super().get_store_function(), self.get_layout().as_fixed().make_indexer()

        def store_all(index: Sequence[object]) -> None:
            for load in self.shown:
                ops.store(self.get_name(), indexer(index), load(index))
            store(index)

        return store_all

    def element(self, offset: sympy.Expr) -> Any:
        """The row-major position of the element that a store to this offset is about."""
        layout = self.get_layout()
        row_major = ir.FlexibleLayout.contiguous_strides(layout.size)
        dims = [
            dim for dim in zip(layout.size, layout.stride, row_major, strict=True) if dim[0] != 1
        ]
        if all(stride == step for _, stride, step in dims):
            return offset
        # A layout may be padded, so the next stride up is not always size times stride.
        dims.sort(
            key=lambda dim: sympy.sympify(dim[1]).replace(lambda x: x.is_Symbol, lambda x: 4096)
        )
        position = sympy.S.Zero
        for _, stride, step in reversed(dims):
            position += FloorDiv(offset, sympy.sympify(stride)) * step
            offset = ModularIndexing(offset, sympy.S.One, sympy.sympify(stride))
        return position


class Report(RecordWriter):
    """Latches a failure of any check before `code`, or traps if the record has no mailbox."""

    since: int
    """The previous report's `code`."""
    ends_call: bool
    """If so it runs after all other kernels, since its latch closes every gate."""

    @classmethod
    def on(cls, device: torch.device, code: int, since: int, ends_call: bool) -> Report:
        node = cls.create(device, [], lambda index: ops.constant(True, torch.bool), code)
        node.freeze_layout()
        node.since, node.ends_call = since, ends_call
        return node


class Join(ir.NopKernel):
    """Stands for the checks that it depends on, so that its dependents need only one edge."""

    def __init__(self, layout: ir.OutputSpec) -> None:
        super().__init__(name=None, layout=layout, inputs=[])
        _register(self)

    def should_allocate(self) -> bool:
        return False


class Gate(Join):
    """A scalar whose load is turned into: have all the checks before `code` passed?"""

    def __init__(self, device: torch.device, code: int) -> None:
        super().__init__(ir.FixedLayout(device, torch.bool, [], []))
        self.code = code
        if not self.should_allocate():
            V.graph.never_reuse_buffers.add(self.get_name())

    def should_allocate(self) -> bool:
        # A reader in another CUDA graph takes it as an input, so it has to exist.
        return self.get_device_or_error().type != "cpu"


class HostStep(ir.ExternKernel):
    """Wrapper code, which `write(wrapper)` produces. On the CPU device it splits a CUDA graph."""

    def __init__(self, device: torch.device, write: Callable[[Any], None]) -> None:
        super().__init__(None, ir.NoneLayout(device=device), [])
        self.write = write
        _register(self)

    def should_allocate(self) -> bool:
        return False

    def has_side_effects(self) -> bool:
        return True

    def codegen(self, wrapper: PythonWrapperCodegen) -> None:
        self.write(wrapper)


ORDERING = (RecordWriter, Join, HostStep)
