"""Census-Income (KDD), the benchmark of the MMoE and PLE papers."""

import gzip
import hashlib
import os
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from mtl_keras import checks
from mtl_keras.datasets.splits import Dataset, Split
from mtl_keras.tasks import Task

_URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/census-income-mld/"
# Of the unpacked files, which stay the same when a mirror compresses them anew.
_SHA256 = {
    "census-income.data.gz": "3676a81db7d3528f3f8b9f3c699d0f0aa28db45e6e994fa0b8ed38327539ee86",
    "census-income.test.gz": "98402b1ab879573d0a7f38a699a40258080e25e33d3401e7bf9c96d3fa0fab8c",
}
COLUMNS = """
    age worker_class industry_code occupation_code education wage_per_hour enrolled marital_status
    major_industry major_occupation race hispanic_origin sex union_member unemployment_reason
    employment_status capital_gains capital_losses dividends tax_filer_status previous_region
    previous_state household_status household_summary instance_weight migration_msa
    migration_region migration_within_region same_house migration_sunbelt employer_size
    parents_present father_country mother_country birth_country citizenship self_employed
    veteran_questionnaire veteran_benefits weeks_worked year income
""".split()  # noqa: SIM905
_CODES = ["industry_code", "occupation_code", "self_employed", "veteran_benefits", "year"]
_DEGREES = ("Associates", "Bachelors", "Masters", "Prof school", "Doctorate")


def census_income(
    group: int = 1,
    *,
    path: str | os.PathLike[str] | None = None,
    as_frame: bool = False,
    seed: int = 0,
) -> Dataset:
    """199,523 training rows from the U.S. Census Bureau's 1994 and 1995 surveys (UCI, CC BY 4.0).

    As in Ma et al. 2018, the test file is halved into validation and test, and neither education
    nor marital status is an input. The survey weight is dropped too.

    Args:
        group: 1 for the tasks "income" (over 50K) and "marital" (never married); 2 for
            "education" (an associate's degree or higher) and "marital".
        path: A folder with census-income.data.gz and census-income.test.gz, instead of a download.
        as_frame: Give x as the raw columns. By default categories are one-hot and numbers are
            standardised, both from the training rows.
    """
    main = {1: "income", 2: "education"}[checks.one_of("group", group, [1, 2])]
    files = [_download(name) if path is None else Path(path, name) for name in _SHA256]
    train, test = (_read(file, [main, "marital"]) for file in files)
    if not as_frame:
        numbers = [name for name in train.x.select_dtypes("number") if name not in _CODES]
        encoder = make_column_transformer(
            (StandardScaler(), numbers),
            remainder=OneHotEncoder(handle_unknown="ignore", dtype=np.float32),
            sparse_threshold=1,
        ).fit(train.x)
        train, test = (
            Split(encoder.transform(x).astype("float32").toarray(), y) for x, y in (train, test)
        )
    return Dataset([Task.binary(main), Task.binary("marital")], train, *test.divide(0.5, seed))


def _read(file: Path, tasks: list[str]) -> Split:
    frame = pd.read_csv(file, names=COLUMNS, skipinitialspace=True, keep_default_na=False)
    labels = {
        "income": frame["income"] == "50000+.",
        "education": frame["education"].str.startswith(_DEGREES),
        "marital": frame["marital_status"] == "Never married",
    }
    x = frame.drop(columns=["income", "education", "marital_status", "instance_weight"])
    return Split(x, {name: labels[name].to_numpy("float32") for name in tasks})


def _download(name: str) -> Path:
    file = Path(keras.utils.get_file(name, _URL + name, cache_subdir="datasets/census_income"))
    if hashlib.sha256(gzip.decompress(file.read_bytes())).hexdigest() != _SHA256[name]:
        raise ValueError(
            f"{file} does not match its checksum. Delete it and try again, or pass `path=`."
        )
    return file
