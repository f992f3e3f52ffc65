"""Train a PyTorch classifier with a loss that was written as an MXNet CustomOp.

Needs the `torch` extra.
"""

from pathlib import Path

import torch

import mxshim.customop
import mxshim.torch

lib = mxshim.customop.load(Path(__file__).with_name("focal_loss.py"))
focal_loss = mxshim.torch.wrap(lib.FocalLoss, gamma=2)

torch.manual_seed(0)
labels = torch.randint(3, (300,))
points = 3 * torch.eye(3)[labels] + torch.randn(300, 3) / 2
model = torch.nn.Linear(3, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

for step in range(101):
    probabilities = focal_loss(model(points), labels.float())
    optimizer.zero_grad()
    # sum() sends back a gradient of 1 everywhere, which leaves the operator's own as it is.
    probabilities.sum().backward()
    optimizer.step()
    if step % 50 == 0:
        accuracy = (probabilities.argmax(1) == labels).float().mean()
        print(f"step {step}: accuracy {accuracy:.2f}")
