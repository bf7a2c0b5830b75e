"""Trains a small convolutional network to read handwritten digits, for the tutorial.

It writes digits.tar.gz, and some pictures that were kept out of training. The data is scikit-learn's copy of the UCI
Optical Recognition of Handwritten Digits set, by E. Alpaydin and C. Kaynak.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HELD_OUT = 300


def train(images, labels):
    torch.manual_seed(0)
    features = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()]
    model = nn.Sequential(*features, nn.Flatten(), nn.Linear(32 * 4 * 4, 10))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(8):
        for batch in torch.randperm(len(images)).split(64):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimiser.step()
    return model.eval()


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.images[order, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target[order])
    model = train(images[HELD_OUT:], labels[HELD_OUT:])
    torch.jit.trace(model, images[:1]).save("model.pt")
    with tarfile.open("digits.tar.gz", "w:gz") as archive:
        archive.add("model.pt")
    np.savez("pictures.npz", image=images[:HELD_OUT].numpy())
    Path("request.json").write_text(json.dumps({"instances": images[:3].tolist()}))
    print("The first three pictures show", labels[:3].numpy())


if __name__ == "__main__":
    main()
