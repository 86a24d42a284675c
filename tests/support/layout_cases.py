"""Each layout's index map, written out, and random chains of views."""

import numpy as np

import fewbits as fb


def cd(n, m):
    return -(-n // m)


def channels(c0):
    return lambda N, C, H, W: (
        (N, cd(C, c0), H, W, c0),
        lambda n, c, h, w: (n, c // c0, h, w, c % c0),
    )


def nz(c0):
    return lambda B, R, K: (
        (B, cd(K, c0), cd(R, 16), 16, c0),
        lambda b, r, k: (b, k // c0, r // 16, r % 16, k % c0),
    )


def permuted(*order):
    return lambda *shape: (
        tuple(shape[i] for i in order),
        lambda *index: tuple(index[i] for i in order),
    )


def fractal_z(N, C, H, W):
    return (cd(C, 16) * H * W, cd(N, 16), 16, 16), lambda n, c, h, w: (
        (c // 16 * H + h) * W + w,
        n // 16,
        n % 16,
        c % 16,
    )


def fractal_z_3d(N, C, D, H, W):
    def index(n, c, d, h, w):
        return ((d * cd(C, 16) + c // 16) * H + h) * W + w, n // 16, n % 16, c % 16

    return (D * cd(C, 16) * H * W, cd(N, 16), 16, 16), index


def ndc1hwc0(N, C, D, H, W):
    return (N, D, cd(C, 16), H, W, 16), lambda n, c, d, h, w: (n, d, c // 16, h, w, c % 16)


def scale_tiles(R, C):
    shape = cd(R, 128), cd(C, 4), 32, 4, 4

    def flat(i, j):
        return (i // 128 * cd(C, 4) + j // 4) * 512 + i % 32 * 16 + i % 128 // 32 * 4 + j % 4

    return shape, lambda i, j: np.unravel_index(flat(i, j), shape)


IMAGE, VOLUME, MATRICES = (18, 35, 5, 7), (17, 19, 2, 3, 6), (2, 37, 70)
# By name: the ACL id, a shape, and from the size of an element to its map.
MAPS = {
    "ND": (2, MATRICES, lambda _: permuted(0, 1, 2)),
    "NCHW": (0, IMAGE, lambda _: permuted(0, 1, 2, 3)),
    "NHWC": (1, IMAGE, lambda _: permuted(0, 2, 3, 1)),
    "HWCN": (16, IMAGE, lambda _: permuted(2, 3, 1, 0)),
    "NCDHW": (30, VOLUME, lambda _: permuted(0, 1, 2, 3, 4)),
    "NDHWC": (27, VOLUME, lambda _: permuted(0, 2, 3, 4, 1)),
    "NC1HWC0": (3, IMAGE, lambda _: channels(16)),
    "NC1HWC0_C04": (12, (2, 3, 9, 9), lambda _: channels(4)),
    "NDC1HWC0": (32, VOLUME, lambda _: ndc1hwc0),
    "FRACTAL_Z": (4, IMAGE, lambda _: fractal_z),
    "FRACTAL_Z_3D": (33, VOLUME, lambda _: fractal_z_3d),
    "FRACTAL_NZ": (29, MATRICES, lambda size: nz(32 if size == 1 else 16)),
    **{
        f"FRACTAL_NZ_C0_{c0}": (i, MATRICES, lambda _, c0=c0: nz(c0))
        for i, c0 in enumerate((16, 32, 2, 4, 8), 50)
    },
    "nChw8c": (None, IMAGE, lambda _: channels(8)),
    "nChw16c": (None, IMAGE, lambda _: channels(16)),
    "VNNI": (
        None,
        (37, 70),
        lambda size: (
            lambda K, N: (
                (cd(K, 4 // size), N, 4 // size),
                lambda k, n: (k // (4 // size), n, k % (4 // size)),
            )
        ),
    ),
    "SCALE_128x4": (None, (300, 70), lambda _: scale_tiles),
}


def stored(x, name):
    shape, index = MAPS[name][2](x.itemsize)(*x.shape)
    storage = np.zeros(shape, f"u{x.itemsize}")
    storage[index(*np.indices(x.shape))] = x.view(storage.dtype)
    return storage.view(x.dtype)


THIRDS = fb.Layout("... r k", "... k//3 r k%3", fill_from=0)


def random_chain(rng, put=lambda x: x, get=lambda x: x, steps=8):
    """Take a Blocked and a NumPy array through the same views, and compare them as they go."""
    whole = x = rng.integers(1, 2000, rng.integers(1, (5, 20, 20))).astype("float16")
    b = fb.to_layout(put(x), "NC1HWC0")
    for _ in range(steps):
        step = rng.integers(5)
        if step == 0:
            order = rng.permutation(x.ndim)
            x, b = x.transpose(order), b.transpose(order)
        elif step == 1:
            key = [
                slice(*rng.choice([None, *range(-n, n + 1, 3)], 2), rng.choice([1, 1, 2, -1]))
                for n in x.shape
            ]
            key = tuple(
                k if len(range(n)[k]) else None if x.ndim < 3 else slice(None)
                for k, n in zip(key, x.shape, strict=True)
            )
            key = key[: key.index(None) + 1] if None in key else key
            x, b = x[(*key, ...)], b[key]
        elif step == 2:
            first = rng.choice([n for n in range(1, x.size + 1) if x.size % n == 0])
            x, b = x.reshape(first, -1), b.reshape(first, -1)
            whole = whole if np.shares_memory(x, whole) else x
        elif step == 3:
            strides, shape = rng.integers(0, whole.size // 8 + 1, 2), rng.integers(1, 4, 2)
            offset = int(rng.integers(whole.size // 2 + 1)) % whole.size
            if offset + strides @ (shape - 1) < whole.size:
                x = np.lib.stride_tricks.as_strided(whole.ravel()[offset:], shape, 2 * strides)
                b = b.as_strided(shape, strides, offset)
        else:
            layouts = [
                THIRDS,
                "ND",
                "FRACTAL_NZ",
                "FRACTAL_NZ_C0_4",
                *["NC1HWC0", "FRACTAL_Z"] * (x.ndim < 5),
            ]
            b = fb.to_layout(b, layouts[rng.integers(len(layouts))])
            whole = x = x.copy()
        np.testing.assert_array_equal(get(fb.from_layout(b)), x, strict=True)
