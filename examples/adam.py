"""Adam as a stateful Python operator whose whole body is one fused kernel."""

import numpy as np

import mxshim
from mxshim import packet


@packet.kernel
def adam_step(w, g, m, v, t, lr, beta1, beta2, eps):
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    w = w - lr * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + eps)
    return w, m, v


class Adam(mxshim.StatefulOp):
    """adam(weight, gradient) updates the weight in place. The state holds the two moments."""

    num_inputs, num_outputs, mutated_inputs = 2, 0, (0,)

    def __init__(self, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps=1e-8):
        self.settings, self.steps = (lr, *betas, eps), 0

    def forward(self, inputs, outputs):
        w, g = inputs
        if self.steps == 0:
            self.m, self.v = np.zeros_like(w), np.zeros_like(w)
        adam_step(w, g, self.m, self.v, self.steps + 1, *self.settings, out=(w, self.m, self.v))
        self.steps += 1


adam = mxshim.register(Adam, name="adam")

if __name__ == "__main__":
    weight, target = np.zeros(3, np.float32), np.array([1, -2, 3], np.float32)
    with adam.create_state(lr=0.1) as step:
        for _ in range(300):
            step(weight, 2 * (weight - target))
    print("the minimum is at", weight.round(3))
