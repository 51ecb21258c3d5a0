"""Trains on handwritten digits, and goes on when ranks are lost or added.

    rondel run -np 3 --min-np 2 -H localhost:3 python examples/elastic_digits.py

Kill any of the processes that it prints. The global batch is fixed, so the job ends with the
weights of an undisturbed job.

The script needs scikit-learn, which the `examples` extra brings.
"""

import argparse
import os

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import rondel.torch as hvd

BATCH_SIZE = 120  # The ranks share this batch.
TRAINING_IMAGES = 1440

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--shard", action="store_true", help="shard the optimizer")
arguments = parser.parse_args()

# 1. Every launch runs the script from here, so it builds everything as for a first one.
hvd.init()
print(f"process {os.getpid()} is rank {hvd.rank()} of {hvd.size()}")
torch.manual_seed(0)
pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
images = (pixels / 16).float()
data = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
sampler = hvd.elastic.ElasticSampler(data)
share = max(BATCH_SIZE // hvd.size(), 1)
loader = DataLoader(data, batch_size=share, sampler=sampler)

model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs)
optimizer = hvd.distribute(model, optimizer, shard=arguments.shard)


# 2. The function starts from wherever the state says.
@hvd.elastic.run
def train(state: hvd.elastic.TorchState) -> None:
    while sampler.epoch < arguments.epochs:
        for index, (batch, truth) in enumerate(loader):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), truth).backward()
            optimizer.step()
            sampler.record_batch(index, share)
            # 3. A lost rank costs the steps since the last commit. Ranks come and go only here.
            state.commit()
        schedule.step()
        sampler.set_epoch(sampler.epoch + 1)
        if hvd.rank() == 0 and sampler.epoch % 10 == 0:
            print(f"epoch {sampler.epoch}")


# 4. Only what is in the state survives a launch.
train(hvd.elastic.TorchState(model, optimizer, sampler=sampler, schedule=schedule))

if hvd.rank() == 0:
    with torch.no_grad():
        scores, truth = model(images[TRAINING_IMAGES:]), labels[TRAINING_IMAGES:]
    accuracy = (scores.argmax(dim=1) == truth).float().mean()
    print(
        f"held-out loss {nn.functional.cross_entropy(scores, truth):.4f}, accuracy {accuracy:.1%}"
    )
