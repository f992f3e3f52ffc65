"""An operator that owns a real resource: an embedding table mapped from a file too big to load."""

import mmap
import tempfile
from pathlib import Path

import numpy as np

import mxshim


class EmbeddingBag(mxshim.StatefulOp):
    """embedding_bag(ids, weights): the weighted sum of the table's rows, along the last axis.

    The file holds rows of `width` float32 values.
    """

    num_inputs = 2

    def __init__(self, table: Path, width: int):
        self.width = width
        with table.open("rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    @classmethod
    def infer_shape(cls, shapes, width):
        ids, weights = shapes
        if ids != weights or not ids:
            raise ValueError(f"embedding_bag needs one weight for each id, not shapes {shapes}")
        return [(*ids[:-1], width)]

    @classmethod
    def infer_type(cls, dtypes):
        return [dtypes[1]]

    def rows(self, ids):
        # Indexing copies, so nothing points into the map when it is time to close it.
        return np.frombuffer(self.memory, np.float32).reshape(-1, self.width)[ids]

    def forward(self, inputs, outputs):
        ids, weights = inputs
        return np.einsum("...n,...nd->...d", weights, self.rows(ids))

    def backward(self, out_grads, inputs, outputs, in_grads):
        return None, np.einsum("...d,...nd->...n", out_grads[0], self.rows(inputs[0]))

    def destroy(self):
        self.memory.close()


embedding_bag = mxshim.register(EmbeddingBag, name="embedding_bag")

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.f32")
        np.arange(12, dtype=np.float32).tofile(path)
        with embedding_bag.create_state(table=path, width=3) as bag:
            print(bag(np.array([[0, 3], [1, 1]]), [[0.5, 0.5], [1, 2]]))
            print("states that C owns:", mxshim.live_objects()["python_state"])
        print("after the block:", mxshim.live_objects()["python_state"])
