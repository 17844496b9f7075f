"""Listen to the edits made to a graph, through GraphModule's node hooks.

The replace hook is not used: while one is registered, replacing a node by a constant crashes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch.fx import Graph, GraphModule, Node

from .callbacks import Callback


@contextmanager
def listening(
    graph: Graph, created: Callable[[Node], None], erasing: Callable[[Node], None]
) -> Iterator[None]:
    """Call `created(node)` for each new node, and `erasing(node)` just before one is erased."""
    owner = graph.owning_module
    if not isinstance(owner, GraphModule):
        yield
        return

    def detach(module: GraphModule) -> None:
        for name, hook in hooks.items():
            if hook in getattr(module, name):
                getattr(module, name).remove(hook)

    # A deep copy of the module inherits the hooks, and sheds them at once.
    hooks = {
        "_create_node_hooks": Callback(created),
        "_erase_node_hooks": Callback(erasing),
        "_deepcopy_hooks": Callback(detach),
    }
    for name, hook in hooks.items():
        getattr(owner, name).append(hook)
    try:
        yield
    finally:
        detach(owner)
        hooks.clear()  # it and `detach` form a cycle, which would keep the graph until a collection
