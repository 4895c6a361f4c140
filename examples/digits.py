"""Classify scikit-learn's handwritten digits with a small convolutional network.

The network has BatchNorm and dropout, and the last batch is short. Each of those makes plain data
parallelism depend on the number of ranks. Here, `python digits.py` and `onemesh run -n 3 digits.py`
end with the same weights.

The data: Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository.
"""

import argparse

import torch
import torch.nn.functional as F
from rich.progress import track
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import onemesh as om

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=8)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--float64", action="store_true", help="compute in float64, to see how equal the weights are"
)
parser.add_argument("--save", metavar="FILE", help="write the weights to this safetensors file")
args = parser.parse_args()
if args.float64:
    torch.set_default_dtype(torch.float64)

run = om.Run(seed=args.seed)
digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.get_default_dtype())
train_set, test_set = random_split(TensorDataset(images, torch.tensor(digits.target)), [0.8, 0.2])

features = nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU()
model = run.model(nn.Sequential(*features, nn.Flatten(), nn.Dropout(0.2), nn.Linear(16 * 6 * 6, 10)))
opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
data = run.loader(train_set, batch_size=64, shuffle=True)

label = f"training on {run.world_size} rank(s)"
for _ in track(data.epochs(args.epochs), label, total=args.epochs, disable=not run.is_main):
    for x, y in data:
        opt.zero_grad()
        F.cross_entropy(model(x), y).backward()
        opt.step()

model.eval()
with torch.no_grad():
    correct = sum((model(x).argmax(1) == y).sum() for x, y in run.loader(test_set, batch_size=128))
run.print(f"accuracy on {run.world_size} rank(s): {correct.item() / len(test_set):.2%}")
if args.save:
    run.save_weights(model, args.save)
