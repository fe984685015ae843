"""Generators and loaders, on files made here."""

import gzip
import hashlib
import json

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn.neighbors

import mtl_keras as mtl
from mtl_keras.datasets import census
from tests.helpers import close


def write_census(folder):
    def row(age, education, marital, income, origin):
        values = dict.fromkeys(census.COLUMNS, "1") | {
            "age": age,
            "education": education,
            "marital_status": marital,
            "income": income,
            "hispanic_origin": origin,
        }
        return ", ".join(values.values()) + "\n"

    train = row("20", "Some college but no degree", "Never married", "- 50000.", "NA")
    train += row("40", "Associates degree-occup /vocational", "Divorced", "50000+.", "Cuban")
    test = row("50", "Children", "Never married", "- 50000.", "Unseen") * 2
    for name, text in (("census-income.data.gz", train), ("census-income.test.gz", test)):
        (folder / name).write_bytes(gzip.compress(text.encode()))


def test_census_labels_and_features(tmp_path):
    write_census(tmp_path)
    first, second = (
        mtl.datasets.census_income(group, path=tmp_path, as_frame=group == 2) for group in (1, 2)
    )
    assert {k: v.tolist() for k, v in first.train.y.items()} == {
        "income": [0, 1],
        "marital": [1, 0],
    }
    assert second.train.y["education"].tolist() == [0, 1]
    assert second.train.x["hispanic_origin"].tolist() == ["NA", "Cuban"]
    assert not {"education", "marital_status", "income", "instance_weight"} & set(second.train.x)
    close([*first.train.x[:, 0], first.test.x[0, 0]], [-1, 1, 2])
    assert first.test.x.shape == (1, first.train.x.shape[1])


def test_a_census_download_is_checked(tmp_path, monkeypatch):
    write_census(tmp_path)
    monkeypatch.setattr(keras.utils, "get_file", lambda name, *_, **__: tmp_path / name)
    with pytest.raises(ValueError, match="checksum"):
        mtl.datasets.census_income()
    for file in tmp_path.iterdir():
        monkeypatch.setitem(
            census._SHA256,
            file.name,
            hashlib.sha256(gzip.decompress(file.read_bytes())).hexdigest(),
        )
    assert len(mtl.datasets.census_income().train.x) == 2


def test_clinc150(tmp_path):
    requests = {
        "train": [["Book a table", "book"], ["a joke", "joke"]],
        "val": [["a pun", "joke"]],
        "test": [["a", "book"]],
    }
    (tmp_path / "data_full.json").write_text(json.dumps(requests))
    (tmp_path / "domains.json").write_text(json.dumps({"fun": ["joke"], "dining": ["book"]}))
    data = mtl.datasets.clinc150(path=tmp_path, length=3)
    assert [data.info["vocabulary"][i] for i in data.validation.x[0]] == ["a", "[UNK]", ""]
    assert data.train.y["domain"].tolist() == ["dining", "fun"]


def test_logic_gates():
    x, y = mtl.datasets.logic_gates().train
    a, b = (x > 0.3).T
    assert len(x) == 800
    close((x - 0.6 * (x > 0.3)).std(), 0.1, 0.01)
    assert (
        min(
            (y[name] == truth).mean()
            for name, truth in (("and", a & b), ("or", a | b), ("xor", a ^ b))
        )
        > 0.99
    )


def test_correlated_tasks():
    data = mtl.datasets.correlated_tasks(0.3, scale=2.0, sines=0)
    weights = data.info["weights"]
    close(weights @ weights.T, [[4, 1.2], [1.2, 4]])
    close((data.train.y["second"] - data.train.x @ weights[1]).std(), 0.1, 0.005)


def test_multi_digits_keeps_test_digits_out_of_training():
    data = mtl.datasets.multi_digits(rows=3000)
    assert data.train.x.shape == (3000, 12, 12, 1)
    train, test = ({image[:4].tobytes() for image in part.x} for part in (data.train, data.test))
    assert not train & test
    top = data.train.x[:, :4].reshape(3000, -1)
    model = sklearn.neighbors.KNeighborsClassifier().fit(top, data.train.y["left"])
    assert model.score(data.test.x[:, :4].reshape(500, -1), data.test.y["left"]) > 0.7


def flat_images(count, classes, shape):
    """Each image's brightness is its label."""
    labels = np.arange(count) % classes
    return np.broadcast_to(labels.reshape(-1, *[1] * len(shape)), (count, *shape)).astype(
        "uint8"
    ), labels


def test_multi_mnist_and_mnist_mtl():
    images = flat_images(100, 10, (28, 28)), flat_images(20, 10, (28, 28))
    x, y = mtl.datasets.multi_mnist(data=images).test
    brightness = (x[..., 0] * 0.3081 + 0.1307) * 255
    close([brightness[:, 0, 0], brightness[:, 25, 25]], [y["left"], y["right"]], 1e-3)
    close(brightness[:, 14, 14], np.maximum(y["left"], y["right"]), 1e-3)
    x, y = mtl.datasets.mnist_mtl(data=images, rows_per_task=30).train
    own = x["task_id"] == 3
    assert own.sum() == np.isfinite(y["is_3"]).sum() == 30
    close(y["is_3"][own], np.round(255 * x["image"][own, 0, 0, 0]) == 3)


def test_cifar_mtl_numbers_the_classes_within_each_superclass():
    fine = [
        (x, y[:, None]) for x, y in (flat_images(count, 100, (32, 32, 3)) for count in (300, 100))
    ]
    x, y = mtl.datasets.cifar_mtl(fine=fine, coarse=[(x, y % 20) for x, y in fine]).test
    own = x["task_id"] == 7
    close(7 + 20 * y["superclass_7"][own], 255 * x["image"][own, 0, 0, 0])
    assert own.sum() == 5


def test_merge_keeps_rows_with_their_labels():
    parts = {
        "zeta": (pd.DataFrame({"a": [1, 2], "b": 0}), ["x", "y"]),
        "alpha": (pd.DataFrame({"b": 0, "a": [3]}), [30]),
    }
    x, y = mtl.datasets.merge(parts, task_ids="task")
    rows = x.assign(**y).sort_values("a").fillna({"zeta": "-", "alpha": 0})
    assert rows[["task", "zeta", "alpha"]].to_numpy().tolist() == [
        [0, "x", 0],
        [0, "y", 0],
        [1, "-", 30],
    ]
    with pytest.raises(ValueError, match="'zeta' has 1 labels for 2 rows"):
        mtl.datasets.merge({"zeta": (np.ones((2, 1)), [1])})
