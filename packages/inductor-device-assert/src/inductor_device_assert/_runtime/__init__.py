"""What runs beside the kernels.

layout          the *record*: the words that a failed check writes, and how to read them
kernels         the Triton functions that write them
mailbox         a record on a GPU, and the pinned memory in which the host sees its failure
guard           around one call: hand out a record, wait for it, raise
wrapper_calls   what Inductor's generated wrapper calls between kernels
failure         the exception; `eager` raises the same one where nothing is compiled
deferred_block  `deferred()`, which waits later, and in which all `ranks` can raise together
threads         torch's state for the calling thread

Generated code uses the names that are exported here.
"""

from .guard import Graph
from .wrapper_calls import fail, mark, record, record_handle, wait

__all__ = ["Graph", "fail", "mark", "record", "record_handle", "wait"]
