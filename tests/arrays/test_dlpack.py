"""Another library's arrays, of which nothing is known but that they speak DLPack."""

import numpy as np
from support import f32


class Foreign:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def test_it_is_read_where_it_lies_and_the_result_is_numpys(lib):
    x = f32(1, 2, 3)
    result = lib.add(Foreign(x), Foreign(x[::-1] * 10))
    assert type(result) is np.ndarray and result.tolist() == [31, 22, 13]
    assert lib.probe(Foreign(x))[0] == x.ctypes.data
