"""Running normalisation: a Python state that trains, is saved, and resumes in a new process.

Needs the `torch` extra.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import mxshim
from mxshim.torch import OpModule


@mxshim.register
class RunningNorm(mxshim.StatefulOp):
    """Normalise each column: by the batch in training, and otherwise by the running statistics."""

    def __init__(self, momentum: float = 0.1, eps: float = 1e-5):
        self.momentum, self.eps = momentum, eps
        self.mean, self.variance = 0.0, 1.0

    def forward(self, inputs, outputs, training):
        (x,) = inputs
        mean, variance = self.mean, self.variance
        if training:
            mean, variance = x.mean(0), x.var(0)
            self.mean = self.mean + self.momentum * (mean - self.mean)
            self.variance = self.variance + self.momentum * (x.var(0, ddof=1) - self.variance)
        self.scale, self.by_batch = 1 / np.sqrt(variance + self.eps), training
        return (x - mean) * self.scale

    def backward(self, out_grads, inputs, outputs, in_grads):
        (dy,), (y,) = out_grads, outputs
        if self.by_batch:
            dy = dy - dy.mean(0) - y * (dy * y).mean(0)
        return dy * self.scale


def make_model():
    return torch.nn.Sequential(torch.nn.Linear(3, 8), OpModule(RunningNorm), torch.nn.Linear(8, 1))


def make_batch(seed):
    x = 50 + 10 * torch.randn(64, 3, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, :1] - x[:, 1:2]) / 10


def train(model, seeds):
    model.train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for seed in seeds:
        x, target = make_batch(seed)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), target).backward()
        optimizer.step()


def evaluate(model):
    x, target = make_batch(-1)
    return f"{torch.nn.functional.mse_loss(model.eval()(x), target).item():.6f}"


if __name__ == "__main__" and len(sys.argv) > 1:
    resumed = make_model()
    resumed.load_state_dict(torch.load(sys.argv[1]))
    train(resumed, range(100, 110))
    print("loss after resuming in a new process:", evaluate(resumed))
elif __name__ == "__main__":
    torch.manual_seed(0)
    model = make_model()
    print("loss at the start:", evaluate(model))
    train(model, range(100))
    with tempfile.TemporaryDirectory() as folder:
        torch.save(model.state_dict(), path := Path(folder, "checkpoint.pt"))
        train(model, range(100, 110))
        print("loss without a stop:", evaluate(model), flush=True)
        subprocess.run([sys.executable, __file__, path], check=True)
