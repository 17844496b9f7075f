"""Find the graphs and operations of a program."""

from collections.abc import Iterator

from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from ._origin import source_line

Program = ExportedProgram | nn.Module | Graph


def graphs(program: Program) -> dict[Graph, str]:
    """Every graph of `program`, subgraphs included, with the path of the module that holds it."""
    if isinstance(program, ExportedProgram):
        program = program.graph_module
    found: dict[Graph, str] = {}
    root: object = program
    if isinstance(program, Graph):
        found[program] = ""
        root = program.owning_module
    if isinstance(root, nn.Module):
        for path, module in root.named_modules():
            # `unflatten` keeps the calls of a module with a preserved signature in a plain list.
            for call in (module, *vars(module).get("_call_modules", ())):
                if (graph := _graph_of(call)) is not None:
                    found.setdefault(graph, path)
    if not found:
        raise TypeError(
            "expected an ExportedProgram, a Graph or a module that holds one, but"
            f" {type(program).__name__} has no FX graph; export or trace it first"
        )
    return found


def nodes(program: Program) -> Iterator[Node]:
    for graph in graphs(program):
        yield from graph.nodes


def called_graph(node: Node) -> Graph | None:
    """The graph that a `call_module` node runs, if its module has one."""
    if node.op != "call_module":
        return None
    module: object = node.graph.owning_module
    for name in str(node.target).split("."):
        module = getattr(module, name, None)
    return _graph_of(module)


def _graph_of(module: object) -> Graph | None:
    # On a user's module, or a ScriptModule, `graph` may be a property that computes or raises.
    attributes = getattr(module, "__dict__", {})
    graph = module.graph if isinstance(module, GraphModule) else attributes.get("graph")
    return graph if isinstance(graph, Graph) else None


def is_operation(node: Node) -> bool:
    """Whether `node` computes something, and so should have an origin."""
    if node.op == "call_module":
        # A subgraph's own nodes speak for it, and the input guards belong to no line.
        return node.target != "_guards_fn" and called_graph(node) is None
    return node.op in ("call_function", "call_method")


def bare_operations(graph: Graph) -> list[Node]:
    """Those that have no origin."""
    return [node for node in graph.nodes if is_operation(node) and not source_line(node.meta)]


def regenerate(graph: Graph) -> None:
    if isinstance(graph.owning_module, GraphModule):
        graph.owning_module.recompile()


def target_name(node: Node) -> str:
    target = node.target
    return str(target) if hasattr(target, "namespace") else getattr(target, "__name__", str(target))


def qualified_name(node: Node, graph_path: str) -> str:
    return f"{graph_path}/{node.name}" if graph_path else node.name
