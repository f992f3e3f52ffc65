"""Build an MXNet operator library, then run it from NumPy: forward, backward and with state."""

import tempfile
from pathlib import Path

import numpy as np

import mxshim

with tempfile.TemporaryDirectory() as folder:
    path = mxshim.build([Path(__file__).with_name("ops.cc")], Path(folder, "libops.so"))
    lib = mxshim.load(path)
print(lib)

x = np.array([[3, 4], [1, 1]], np.float32)
weight = np.array([1, 2], np.float32)
print("rms_norm:", lib.rms_norm(x, weight, eps=1e-6), sep="\n")

y, pullback = lib.rms_norm.vjp(x, weight)
dx, dweight = pullback(np.ones_like(y))
print("gradient of the weight:", dweight)

with lib.moving_average.create_state(weight, decay=0.5) as average:
    for reading in ([0, 8], [4, 0], [4, 0]):
        print(f"moving average after {reading}:", average(reading))
    print("states that C owns:", mxshim.live_objects()["state"])
print("after the block:", mxshim.live_objects()["state"])
