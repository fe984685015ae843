"""What the quality scripts share."""

import argparse
import gzip
import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd

SEEDS = (0, 1, 2)


def arguments(description, **experiments):
    """Reads `DATA [experiment ...]`. Returns the folder, and the experiments to run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a folder laid out as docs/results.md describes")
    parser.add_argument("only", nargs="*", help=f"some of {list(experiments)}; by default all")
    options = parser.parse_args()
    if unknown := set(options.only) - set(experiments):
        parser.error(f"{sorted(unknown)} are not among {list(experiments)}")
    return options.data, [experiments[name] for name in options.only or experiments]


def run(description, *experiments):
    folder, chosen = arguments(description, **{e.__name__: e for e in experiments})
    for experiment in chosen:
        print(f"\n### {experiment.__name__}\n", flush=True)
        experiment(folder)


def fit(
    model, train, validation, epochs, batch_size=256, patience=2, monitor="val_loss", **options
):
    """Trains, and keeps the epoch that did best on validation."""
    stop = keras.callbacks.EarlyStopping(monitor, patience=patience, restore_best_weights=True)
    return model.fit(
        *train,
        batch_size,
        epochs,
        verbose=0,
        callbacks=[stop],
        validation_data=tuple(validation),
        **options,
    )


def over_seeds(name, experiment, digits=4, seeds=SEEDS):
    """Prints a Markdown row: the mean and deviation of each figure from `experiment(seed)`."""
    results = []
    for seed in seeds:
        keras.utils.set_random_seed(seed)
        results.append(experiment(seed))
    table = pd.DataFrame(results)
    cells = (
        f"{key} {values.mean():.{digits}f} ± {values.std():.{digits}f}"
        for key, values in table.items()
    )
    print(f"|{name}|{'|'.join(cells).replace(' ± nan', '')}|", flush=True)
    return table


def split_table(folder, name):
    """A table from `tables/`, and its entry in their index. Its `split` column assigns the rows."""
    index = json.loads((folder / "tables/index.json").read_text())
    return pd.read_parquet(folder / f"tables/{name}.parquet"), index[name]


def parts(frame):
    """The training, validation and test rows."""
    rows = frame.drop(columns="split")
    return [rows[frame["split"] == part] for part in ("train", "validation", "test")]


def _idx(folder, part):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes()), "uint8")
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 28, 28), labels[8:]


def digits(folder):
    """MNIST's 10,000 test digits for training, and 5,000 other digits for testing."""
    others = np.loadtxt(folder / "mnist/mnist_5k.csv.gz", "uint8", delimiter=",")
    return _idx(folder / "mnist", "t10k"), (others[:, :-1].reshape(-1, 28, 28), others[:, -1])


def fashion(_):
    """From Debian's dataset-fashion-mnist."""
    folder = Path("/usr/share/datasets/fashion-mnist")
    return _idx(folder, "train"), _idx(folder, "t10k")
