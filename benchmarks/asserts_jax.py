"""What JAX's checkify costs on the first two workloads of asserts_gpu.py. It never waits.

python benchmarks/asserts_jax.py        needs jax, with a GPU
"""

import statistics
import time

import jax
import jax.numpy as jnp
from jax.experimental import checkify


def swiglu(a, b):
    return jax.nn.silu(a) * b


def rms_norm(x, weight):
    y = x.astype(jnp.float32)
    return (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype) * weight


def overhead(function, *shapes):
    def checked(*args):
        y = function(*args)
        checkify.check(jnp.isfinite(y).all(), "not finite")
        return y

    def clock(step):
        start = time.perf_counter()
        for _ in range(50):
            result = step(*args)
        jax.block_until_ready(result)
        return time.perf_counter() - start

    args = [jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in shapes]
    plain, with_check = jax.jit(function), jax.jit(checkify.checkify(checked))
    return statistics.median([clock(with_check) / clock(plain) - 1 for _ in range(21)][1:])


if __name__ == "__main__":
    print(f"jax {jax.__version__}, {jax.devices()[0].device_kind}")
    print(f"SwiGLU, 8192 x 8192     {overhead(swiglu, (8192, 8192), (8192, 8192)):+.1%}")
    print(f"RMSNorm, 65536 x 4096   {overhead(rms_norm, (65536, 4096), (4096,)):+.1%}")
