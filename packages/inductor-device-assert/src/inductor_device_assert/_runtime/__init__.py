"""What runs beside the kernels.

layout    the *record*: the words that a failed check writes, and how to read them
kernels   the Triton functions that write them
mailbox   a record on a GPU, and how the host hears of a failure in it
guard     around one call: hand out a record, wait for it, raise
steps     what the generated wrapper calls between kernels
failure   the exception; `eager` raises the same one where nothing is compiled
block     `deferred()`, which waits later, and in which all `ranks` can raise together
threads   torch's state for the calling thread

Generated code uses the names that are exported here.
"""

from .guard import Graph
from .steps import fail, mark, record, record_handle, wait

__all__ = ["Graph", "fail", "mark", "record", "record_handle", "wait"]
