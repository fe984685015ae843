"""CLINC150: short requests to an assistant, labelled with an intent and its domain."""

import json
import os
from pathlib import Path

import keras
import numpy as np

from mtl_keras import checks
from mtl_keras.datasets.splits import Dataset, Split
from mtl_keras.tasks import Task

_URL = "https://raw.githubusercontent.com/clinc/oos-eval/master/data/"
_SHA256 = {
    "data_full.json": "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
    "domains.json": "b947b579d3b8e74b06f93b01083d8efaff2888b43a3e362533bd88a6e1211b3a",
}


def clinc150(*, path: str | os.PathLike[str] | None = None, length: int = 28) -> Dataset:
    """The tasks "intent" (150 classes) and "domain" (10). Larson et al. 2019, CC BY 3.0.

    x is word ids, with 0 for padding and 1 for a word not seen in training; `info["vocabulary"]`
    lists the words. The out-of-scope requests are left out.

    Args:
        path: A folder with data_full.json and domains.json, instead of a download.
        length: Requests are cut or padded to this many words.
    """
    checks.whole_number("length", length, maximum=checks.MOST_UNITS)
    files = [
        keras.utils.get_file(name, _URL + name, file_hash=sha, cache_subdir="datasets/clinc150")
        if path is None
        else Path(path, name)
        for name, sha in _SHA256.items()
    ]
    requests, domains = (json.loads(Path(file).read_bytes()) for file in files)
    domain_of = {intent: domain for domain, intents in domains.items() for intent in intents}
    words = keras.layers.TextVectorization(output_sequence_length=length)
    words.adapt([text for text, _ in requests["train"]])

    def encode(name: str) -> Split:
        texts, intents = zip(*requests[name], strict=True)
        x = keras.ops.convert_to_numpy(words(list(texts))).astype("int32")
        return Split(
            x, {"intent": np.array(intents), "domain": np.array([domain_of[i] for i in intents])}
        )

    tasks = [
        Task.multiclass("intent", sorted(domain_of)),
        Task.multiclass("domain", sorted(domains)),
    ]
    info = {"vocabulary": words.get_vocabulary()}
    return Dataset(tasks, encode("train"), encode("val"), encode("test"), info=info)
