"""Workload H: a whole short job, from building the model to predicting, on the default backend.

python -m benchmarks.jobs

Each figure is the best of 3 turns, in a process that has already run the job once.
"""

import keras
import numpy as np
import torch
from torch import nn

import mtl_keras as mtl
from benchmarks import by_hand
from benchmarks.timing import in_turns, problem

ROWS, HELD_OUT, WIDTH, BATCH = 4000, 1000, 40, 128
TASKS, X, Y = problem(3, ROWS + HELD_OUT, WIDTH)
TRAIN, VALIDATION = (
    (X[rows], {name: y[rows] for name, y in Y.items()}) for rows in (slice(ROWS), slice(ROWS, None))
)


def build():
    return mtl.models.shared_bottom(keras.Input((WIDTH,)), TASKS)


def run(model, epochs):
    model.fit(*TRAIN, BATCH, epochs, verbose=0, validation_data=VALIDATION)
    model.predict(VALIDATION[0], verbose=0)


def ours(epochs):
    model = build()
    model.compile("adam")
    run(model, epochs)


def stock_keras(epochs):
    run(by_hand.plain(build()), epochs)


def pytorch_loop(epochs):
    """With fused Adam, and no metric but the validation loss."""
    trunk = nn.Sequential(nn.Linear(WIDTH, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU())
    heads = [nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1)) for _ in TASKS]
    optimizer = torch.optim.Adam(nn.ModuleList([trunk, *heads]).parameters(), fused=True)
    x, y = torch.as_tensor(X), torch.as_tensor(np.hstack(list(Y.values())))

    def logits(rows):
        features = trunk(x[rows])
        return torch.cat([head(features) for head in heads], 1)

    def loss(rows):
        return len(TASKS) * nn.functional.binary_cross_entropy_with_logits(logits(rows), y[rows])

    for _ in range(epochs):
        for rows in torch.randperm(ROWS).split(BATCH):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
        with torch.no_grad():
            loss(slice(ROWS, None)).item()
    logits(slice(ROWS, None)).sigmoid().detach().numpy()


if __name__ == "__main__":
    contenders = (ours, stock_keras, pytorch_loop)
    for contender in contenders:
        contender(1)
    print("|Backend|Epochs|Ours|Stock Keras|A PyTorch loop|\n|-|-|-|-|-|")
    for epochs in (1, 20, 100):
        times = in_turns([lambda c=c, epochs=epochs: c(epochs) for c in contenders], 3)
        cells = "|".join(f"{time:.2f} s" for time in times)
        print(f"|{keras.backend.backend()}|{epochs}|{cells}|", flush=True)
