"""Plain PyTorch for one device: a small convolutional network learns scikit-learn's handwritten digits.

`python one_device.py a.safetensors` and `onemesh spread -n 3 --shard one_device.py b.safetensors` save the
same weights, though the network has BatchNorm and the last batch is short. It computes in float64.

The data: Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, UCI Machine Learning Repository.
"""

import sys

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
device = "cuda" if torch.cuda.is_available() else "cpu"

digits = load_digits()
rows = TensorDataset(torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target))
train_set, test_set = random_split(rows, [0.8, 0.2])

features = nn.Conv2d(1, 16, 3, bias=False), nn.BatchNorm2d(16), nn.GELU()
model = nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 6 * 6, 10)).to(device)
opt = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)

for epoch in range(3):
    for x, y in DataLoader(train_set, batch_size=64, shuffle=True):
        opt.zero_grad()
        loss = F.cross_entropy(model(x.to(device)), y.to(device))
        loss.backward()
        opt.step()
    print(f"epoch {epoch}: loss {loss.item():.6f}")

model.eval()
with torch.no_grad():
    correct = sum((model(x.to(device)).argmax(1).cpu() == y).sum() for x, y in DataLoader(test_set, 128))
print(f"accuracy: {correct / len(test_set):.2%}")
if sys.argv[1:]:
    save_file(model.state_dict(), sys.argv[1])
