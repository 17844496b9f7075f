"""Listen to the edits made to a graph, through GraphModule's node hooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.fx import Graph, GraphModule, Node


@contextmanager
def listening(
    graph: Graph, replaced: Callable[[Node, Node], None], erasing: Callable[[Node], None]
) -> Iterator[None]:
    """Call `replaced(old, new)` for each use that is moved, and `erasing(node)` before erasure."""
    owner = graph.owning_module
    if not isinstance(owner, GraphModule):
        yield
        return
    by_name = {node.name: node for node in graph.nodes}  # torch reports only the new node's name

    def on_create(node: Node) -> None:
        by_name[node.name] = node

    def on_replace(old: Node, new: str, user: Node) -> None:
        if by_name.setdefault(new, old) is not old:  # else `old` is just being renamed
            replaced(old, by_name[new])

    def on_erase(node: Node) -> None:
        erasing(node)

    def detach(module: Any) -> None:
        for name, hook in hooks.items():
            if hook in getattr(module, name):
                getattr(module, name).remove(hook)

    # Plain functions, because deepcopy clones a bound method's object. A copy of the module
    # inherits the hooks, and sheds them at once.
    hooks: dict[str, Any] = {
        "_create_node_hooks": on_create,
        "_replace_hooks": on_replace,
        "_erase_node_hooks": on_erase,
        "_deepcopy_hooks": detach,
    }
    for name, hook in hooks.items():
        getattr(owner, name).append(hook)
    try:
        yield
    finally:
        detach(owner)
        by_name.clear()
