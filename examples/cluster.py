"""An array that is larger than one machine, through Dask: `python examples/cluster.py`.

Each block is made, multiplied and dropped by itself. The weight travels as its portable pickle, and
is packed again for whichever CPU a worker has. For a real cluster, give `Client` its address.
"""

import dask
import dask.array as da
import numpy as np
from dask.distributed import Client

import fewbits as fb


def project(rows, weight):
    """`gelu(rows @ weight.T)` for a Dask array of rows, lazily."""
    return rows.map_blocks(
        fb.linear,
        dask.delayed(weight),
        activation="gelu",
        out_dtype="float32",
        chunks=(rows.chunks[0], weight.shape[0]),
        meta=np.empty((0, 0), np.float32),
    )


def local_cluster():
    return Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)


if __name__ == "__main__":
    weight = fb.pack(fb.quantize(np.random.default_rng(0).standard_normal((256, 1024)), "fp8"))
    wide = da.random.default_rng(1).standard_normal((1_000_000, 1024), chunks=(20_000, -1))
    rows = wide.map_blocks(fb.cast, "bf16", meta=np.empty((0, 0), "bfloat16"))
    with local_cluster():
        print(project(rows, weight).mean().compute())
