"""What runs beside the kernels. Generated code calls the names that are exported here.

layout   the record: the words that a failed check writes, and how to read them
mailbox  a record on a GPU, and how the host hears of a failure in it
graph    one call: hand out a record, wait for it, raise
block    `deferred()`, which waits later, and in which all `ranks` can raise together
origins  the op that made a NaN
pieces   a NaN that crosses a graph break
"""

from .graph import Graph, fail, mark, record, record_handle, wait

__all__ = ["Graph", "fail", "mark", "record", "record_handle", "wait"]
