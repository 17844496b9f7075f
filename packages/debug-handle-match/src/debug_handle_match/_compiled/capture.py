"""Run a program through Dynamo alone, and keep its graphs with their inputs and gradients."""

import contextlib
import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from .._graph import cut, ops
from .._hooks.compiler import Compiler, afresh, faithful_checkpoints, in_place_of_inductor
from .._hooks.dispatch import unwatched, version
from .._hooks.programs import leaves
from .._whole.locator import module_stacks
from .._whole.program import Modes
from .._whole.state import copies

_OPERATORS = {
    "truediv": "div", "itruediv": "div_", "floordiv": "floor_divide", "mod": "remainder",
    "iadd": "add_", "isub": "sub_", "imul": "mul_", "invert": "bitwise_not",
}  # fmt: skip


@dataclass
class GraphCall:
    """One call of one of Dynamo's graphs."""

    module: GraphModule
    modes: Modes
    is_first: bool
    _inputs: list[Any]
    #: The positions of the inputs that it writes to, and that autograd knows to be no leaves.
    written: set[int] = field(default_factory=set)
    #: By position, the gradient that each output was given.
    tangents: dict[int, torch.Tensor] = field(default_factory=dict)
    #: The modules that each node ran in. Layers of one class may share a graph.
    stacks: dict[Node, Any] = field(default_factory=dict)

    def label(self) -> None:
        """Make the graph's nodes name the modules of this call."""
        for node, stack in self.stacks.items():
            node.meta["nn_module_stack"] = stack

    @property
    def uses_half(self) -> bool:
        values = leaves([cut.traced_value(node) for node in self.module.graph.nodes])
        return any(getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) for x in values)

    def inputs(self) -> tuple[list[Any], list[Any]]:
        """Copies of the inputs as leaves, and what to call the graph with."""
        fresh = copies(self._inputs)
        with torch.enable_grad():
            return fresh, [x.clone() if i in self.written else x for i, x in enumerate(fresh)]


class Names:
    """Names calls as `torch.export` does: `linear`, `linear_1` and so on, across all graphs."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._given: dict[Hashable, str] = {}

    def of(self, call: Hashable, function: str) -> str:
        if call not in self._given:
            count = self._uses[function]
            self._given[call] = f"{function}_{count}" if count else function
            self._uses[function] += 1
        return self._given[call]


def function_name(node: Node) -> str:
    name = node.target if isinstance(node.target, str) else node.target.__name__
    name = name.partition(".")[0]
    name = name.strip("_") if name.startswith("__") else name
    return _OPERATORS.get(name, name)


class Capture:
    """A runner. It keeps the first call of each graph, and later ones up to `budget` bytes."""

    def __init__(self, compiler: Compiler, modules: Mapping[int, str], budget: float) -> None:
        self._compiler, self._modules, self._budget = compiler, modules, budget
        self._names = Names()
        self.calls: list[GraphCall] = []

    @contextlib.contextmanager
    def __call__(self, function: Any) -> Iterator[Any]:
        def backend(module: GraphModule, _: Any) -> Any:
            held = functools.cache(lambda: _lift_tensors(module))  # Dynamo is not done with it yet.
            return lambda *given: self._run(module, *given, *held())

        with afresh(), in_place_of_inductor(backend):
            yield torch.compile(function, **self._compiler.tracing)

    def _run(self, module: GraphModule, *inputs: Any) -> Any:
        is_first = all(call.module is not module for call in self.calls)
        if is_first:
            self._label(module)
        else:
            self._budget -= sum(x.numel() * x.element_size() for x in inputs if torch.is_tensor(x))
            if self._budget < 0:
                return interpret(module, inputs)
        with unwatched():
            call = GraphCall(module, Modes.current(), is_first, copies(list(inputs)))
        call.stacks = module_stacks((n for g in _graphs(module) for n in g.nodes), self._modules)
        if is_first:
            call.label()
        self.calls.append(call)
        inner = {
            i: version(x) for i, x in enumerate(inputs) if torch.is_tensor(x) and not x.is_leaf
        }
        outputs = interpret(module, inputs)
        call.written = {i for i, before in inner.items() if version(inputs[i]) > before}
        for index, output in enumerate(leaves(outputs)):
            if torch.is_tensor(output) and not output.is_leaf:
                output.register_hook(functools.partial(_keep, call.tangents, index))
        return outputs

    def _label(self, module: GraphModule) -> None:
        for node in (node for graph in _graphs(module) for node in cut.calls(graph)):
            node.meta["call_name"] = self._names.of(node, function_name(node))


def _graphs(module: GraphModule) -> list[Graph]:
    return [sub.graph for sub in module.modules() if isinstance(sub, GraphModule)]


def _lift_tensors(module: GraphModule) -> list[torch.Tensor]:
    """Make inputs of the tensors that the graph holds, such as an optimizer's weights."""
    graph, held = module.graph, []
    for node in graph.find_nodes(op="get_attr"):
        if torch.is_tensor(value := ops.attribute(module, node)):
            with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
                node.replace_all_uses_with(graph.placeholder(node.name), propagate_meta=True)
            graph.erase_node(node)
            held.append(value)
    return held


def interpret(module: GraphModule, inputs: Any) -> Any:
    interpreter = Interpreter(module)
    interpreter.extra_traceback = False
    with faithful_checkpoints():
        return interpreter.run(*inputs)


@torch.compiler.disable
def _keep(tangents: dict[int, torch.Tensor], index: int, gradient: torch.Tensor | None) -> None:
    if gradient is not None and index not in tangents:
        with unwatched():
            tangents[index] = gradient.detach().clone()
