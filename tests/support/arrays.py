"""One generator of awkward arrays, for every backend."""

import numpy as np
from hypothesis import strategies as st

from nanguard.devices.formats import FORMATS
from support import INF, NAN, values

EVERY = [
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "complex64",
    "complex128",
]


@st.composite
def strided_arrays(draw):
    dtype = FORMATS[draw(st.sampled_from(EVERY))].dtype
    if dtype.isbuiltin == 1 and draw(st.sampled_from([False, False, True])):
        dtype = dtype.newbyteorder()
    shape = draw(st.lists(st.integers(0, 7), max_size=3))
    if draw(st.booleans()):
        shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([33, 600, 2100])))
    skew, size = draw(st.sampled_from([0, 0, 0, 1, 3])), int(np.prod(shape)) * dtype.itemsize
    array = np.ndarray(shape, dtype, np.empty(size + 3, np.uint8), skew)
    array[...] = values(shape)
    if dtype.kind == "c":
        array.imag = values(shape).T.reshape(shape)
    if array.size:
        special = st.tuples(st.integers(0, array.size - 1), st.sampled_from([NAN, INF, -INF, 0.0]))
        for position, value in draw(st.lists(special, max_size=4)):
            array.flat[position] = value
    starts, strides = st.sampled_from([None, 1]), st.sampled_from([1, 1, 2, -1, -3])
    steps = [slice(draw(starts), None, draw(strides)) for _ in shape]
    return array[(*steps, ...)].transpose(draw(st.permutations(range(len(shape)))))
