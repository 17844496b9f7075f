"""The first two workloads of asserts_gpu.py in JAX, with and without checkify. It never waits."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The GPU is shared with torch.

import jax
import jax.numpy as jnp
from jax.experimental import checkify


def swiglu(a, b):
    return jax.nn.silu(a) * b


def rms_norm(x, weight):
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


SHAPES = {"swiglu": [(8192, 8192), (8192, 8192)], "rms_norm": [(65536, 4096), (4096,)]}


class Workload:
    def __init__(self, name):
        function = globals()[name]

        def checked(*args):
            y = function(*args)
            checkify.check(jnp.isfinite(y).all(), "not finite")
            return y

        args = [jax.random.normal(jax.random.key(0), s, jnp.bfloat16) for s in SHAPES[name]]
        compiled = {"jax": jax.jit(function), "checkify": jax.jit(checkify.checkify(checked))}
        self.steps = {name: self._step(call, args) for name, call in compiled.items()}
        for step in self.steps.values():
            step()
            self.finish()

    def _step(self, call, args):
        def step():
            self._last = call(*args)

        return step

    def finish(self):
        jax.block_until_ready(self._last)
