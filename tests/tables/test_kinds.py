"""Every column is used, or refused, or left out and shown as such."""

import io
import uuid
from decimal import Decimal

import keras
import numpy as np
import pandas as pd
import pytest

import mtl_keras as mtl
from tests.helpers import QUICK, close
from tests.tables.frames import bare_model, make_frame, same_arrays, with_text_and_vectors

ROWS = 200
RNG = np.random.default_rng(0)
PRICES = pd.Series(RNG.lognormal(6, 1.5, ROWS).round(2))
GRADES = pd.Series(RNG.integers(1, 6, ROWS))
TIMES = pd.Series(pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(10**7, size=ROWS), "s"))
UUIDS = [str(uuid.UUID(bytes=RNG.bytes(16))) for _ in range(ROWS)]


def table(values, name="it"):
    return pd.DataFrame({name: values, "other": np.arange(len(values)) % 2})


def with_cell(values, cell):
    return pd.Series(values, dtype=object).mask(np.arange(len(values)) == 7, cell)


def cycle(*values):
    return [values[row % len(values)] for row in range(ROWS)]


def same_model_and_arrays(messy, clean):
    model, reference = bare_model(messy), bare_model(clean)
    assert model.get_layer("table").description == reference.get_layer("table").description
    same_arrays(reference.encode(messy), reference.encode(clean))


@pytest.mark.parametrize(
    ("messy", "clean"),
    [
        (with_cell(PRICES.astype(str), " "), with_cell(PRICES, np.nan).astype(float)),
        (PRICES.map("\xa0{}".format), PRICES),
        (GRADES.astype(str), GRADES),
        (with_cell(PRICES.astype(str).map(Decimal), 3), with_cell(PRICES, 3).astype(float)),
        (cycle("TRUE", "false", ""), cycle(1, 0, np.nan)),
        (TIMES.astype(str), TIMES),
        (TIMES.dt.strftime(" %Y-%m-%d "), TIMES.dt.normalize()),
        (TIMES.dt.strftime("%Y-%m-%dT%H:%M:%S+01:00"), TIMES - pd.Timedelta(hours=1)),
        (with_cell(TIMES.astype(str), ""), TIMES.mask(TIMES.index == 7)),
        (TIMES.dt.to_period("M"), TIMES.dt.to_period("M").dt.to_timestamp()),
        (cycle("New\xa0York", "New York\u200b", "Oslo"), cycle("New York", "New York", "Oslo")),
    ],
)
def test_text_that_spells_numbers_or_iso_dates_is_the_clean_column(messy, clean):
    same_model_and_arrays(table(messy), table(clean))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (with_cell(PRICES, "?"), r"has '\?' in row 7.*na_values=\['\?'\]"),
        (with_cell(GRADES, "#DIV/0!"), r"has '#DIV/0!' in row 7.*na_values=\['#DIV/0!'\]"),
        (with_cell(GRADES, "three"), r"has 'three' in row 7"),
        (PRICES.astype(object).mask(PRICES < 999, "unknown"), r"na_values=\['unknown'\]"),
        (
            PRICES.astype(object).mask(PRICES > 999, pd.Series(cycle("no", "n/k", "refused"))),
            "na_values=",
        ),
        (cycle(*(f"${i}" for i in range(30)), "unknown"), r"'\$0' in row 0"),
        (with_cell(PRICES, "about 12"), r"'about 12' in row 7.*converters="),
        (PRICES.map("${}".format), r"has '\$.* and 197 more.*converters="),
        (cycle("5 €", "10 €", "20 €"), r"'5 €' in row 0"),
        (PRICES.map("{} kg".format), r" kg' in row 0"),
        (GRADES.map("{}%".format), r"%' in row 0"),
        (PRICES.map("{:,}".format), r"thousands=','"),
        (PRICES.astype(str).str.replace(".", ","), r"decimal=','"),
        (with_cell(PRICES, "(12.5)"), r"'\(12.5\)' in row 7"),
        (with_cell(PRICES, "10²"), r"'10²' in row 7"),
        ([*PRICES, PRICES.sum()], r"in row 200. That is the sum.*skipfooter"),
        *(
            (TIMES.dt.strftime(spelling), r"dates or times.* in row 0.*date_format=")
            for spelling in (
                "%d/%m/%Y",
                "%m/%d/%y %H:%M",
                "%d.%m.%Y",
                "%d %b %Y",
                "%B %d, %Y",
                "%c",
            )
        ),
        (with_cell(TIMES.astype(str), "2024-02-30"), r"has '2024-02-30' in row 7"),
        (TIMES.dt.time, r"pd.to_timedelta"),
        ([str([price, 1.5]) for price in PRICES], r"must hold lists.*json.loads"),
        ([[price] * (2 + (price > 999)) for price in PRICES], r"vectors of length 2, but has 3"),
        ([{"a": price} for price in PRICES], r"single values.*json_normalize"),
    ],
)
def test_a_column_that_cannot_be_read_is_refused_with_the_cells_and_the_fix(values, message):
    with pytest.raises(ValueError, match=rf"Column 'it' .*{message}"):
        bare_model(table(values))


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        *((name, GRADES, "category") for name in ("uid", "userid", "MOVIEID", "itemId", "User Id")),
        *((name, GRADES, "number") for name in ("paid", "is_valid", "lipid", "fluid", "squid")),
        ("it", cycle("01234", "90210", "10001"), "category"),
        ("it", cycle("0", "1", "2", "3+"), "category"),
        ("it", cycle("10-24", "25-39", "55+"), "category"),
        ("it", cycle("1.2.3", "1.2.10", "2.0.0"), "category"),
        ("it", cycle("Jan-2018", "Feb-2018"), "category"),
        ("it", cycle("36 months", "60 months"), "category"),
        ("it", cycle(*map(str, range(25)), "39,68", "12,65,60", "unknown"), "category"),
        ("it", cycle(*(f"u{i}" for i in range(40))), "category"),
        ("it", cycle("New York", "San José"), "category"),
        ("it", pd.Categorical(GRADES), "category"),
        ("it", [f"The film, part {i}" for i in range(ROWS)], "text"),
        ("it", [f"第{i}部电影" for i in range(ROWS)], "text"),
        ("it", RNG.normal(size=(ROWS, 3)).tolist(), "vector"),
        ("it", [[]] * 300 + [[0.5, 1.5], [2.5, 0.25]], "vector"),
        ("it", list(RNG.integers(2, size=(ROWS, 8))), "vector"),
        ("it", list(RNG.integers(9, size=(ROWS, 8))), "list"),
        ("it", cycle([4.5], [3.0, 0.5], None), "list"),
        ("it", cycle([1.0, np.nan], [2.0, 3.0]), "list"),
    ],
)
def test_the_kind_is_the_one_that_was_meant(name, values, kind):
    assert bare_model(table(values, name)).columns.loc[name, "kind"] == kind


def test_the_users_choice_of_kind_wins():
    frame = table(cycle("$5", "$10")).assign(
        ids=cycle([1.0, 2.0], [2.0, 3.0]), counts=cycle([1, 7], [4, 2]), note=cycle("a b", "b c")
    )
    model = bare_model(frame, categorical=["it", "ids"], numeric="counts", text=["note"])
    assert model.columns["kind"].tolist() == ["category", "number", "list", "vector", "text"]


def test_what_became_of_each_column_is_shown_with_one_warning(tmp_path):
    frame = pd.DataFrame(
        {
            "Unnamed: 0": range(ROWS),
            "token": UUIDS,
            "coupon": pd.Series(UUIDS).where(GRADES == 1),
            "country": "NO",
            "shop": cycle(*["big"] * 50, *(f"s{i}" for i in range(150))),
            "pair": [f"p{i // 2}" for i in range(ROWS)],
            "price": PRICES.mask(PRICES.index < 50),
            "later": 1,
            "clicked": "no",
        }
    )
    with pytest.warns(
        UserWarning, match=r"'token' \(its values do not repeat\).*'country'"
    ) as seen:
        bare_model(frame, exclude="later").save(tmp_path / "model.keras")
    assert [own.filename for own in seen if "columns" in str(own.message)] == [
        bare_model.__code__.co_filename
    ]
    model = mtl.load_model(tmp_path / "model.keras")
    columns = model.columns
    assert list(columns.index) == list(frame)
    assert columns["reason"][columns["kind"] == "left out"].to_dict() == {
        "Unnamed: 0": "its values do not repeat",
        "token": "its values do not repeat",
        "country": "it is constant",
        "later": "it is excluded",
    }
    assert columns.loc["price", ["values", "nulls"]].tolist() == [150, 0.25]
    assert columns.loc["shop", ["values", "rare"]].tolist() == [151, 0.75]
    assert columns.loc["pair", ["values", "rare"]].tolist() == [100, 0]
    assert columns.loc["clicked", "kind"] == "label"
    # Of the coupons, only whether there is one is kept.
    ids = model.encode(frame[["coupon", "shop", "pair", "price"]])["table_categories"]
    assert (ids[:, 0] == (GRADES != 1)).all()


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (table(GRADES + 45000, "order_date"), "'order_date' is read as numbers.*1899-12-30"),
        (table([f"n{i} " * 100 for i in range(ROWS)]), "'it' loses 50% of its words.*max_length"),
    ],
)
def test_a_doubtful_column_warns(frame, message):
    with pytest.warns(UserWarning, match=message):
        bare_model(frame)


def test_text_and_vectors_are_learned_from_in_chunks_and_saved(tmp_path):
    columns = ["title", "vector", "clicked", "watch time"]
    train, test = (with_text_and_vectors(make_frame(rows))[columns] for rows in (600, 200))
    model = bare_model(train)
    model.compile(keras.optimizers.Adam(0.05), **QUICK)
    model.fit(lambda: [train[:300], train[300:]], batch_size=50, epochs=4, verbose=0)
    test = test.assign(title=test["title"].str.upper() + " never seen")
    model.save(tmp_path / "model.keras")
    scores = mtl.report(mtl.load_model(tmp_path / "model.keras"), test)
    assert scores.loc["clicked", "auc"] > 0.99
    assert scores.loc["watch time", "r2"] > 0.95


def test_a_vector_is_standardised_and_a_missing_one_is_flagged():
    vectors = RNG.uniform(size=(ROWS, 3)) * [1, 1e3, 1e-3] + 7
    frame = pd.DataFrame({"it": [*vectors, None]})
    features = bare_model(frame).representation(frame)
    close(features[:-1, :3], (vectors - vectors.mean(axis=0)) / vectors.std(axis=0), 5e-3)
    assert features[-1].tolist() == [0, 0, 0, 1]
    assert not features[:-1, 3].any()


CSV = make_frame(ROWS).drop(columns="history").assign(price=PRICES, day=TIMES.dt.date)
RESAVED = {
    "as text": (CSV.to_csv(index=False), {"dtype": str}),
    "blanks kept": (CSV.to_csv(index=False), {"keep_default_na": False}),
    "spaces after commas": (
        CSV.iloc[:0].to_csv(index=False) + CSV.to_csv(index=False, header=False).replace(",", ", "),
        {},
    ),
    "columns reversed": (CSV[CSV.columns[::-1]].to_csv(index=False), {}),
    "empty rows": (CSV.to_csv(index=False) + (",".join([""] * CSV.shape[1]) + "\n") * 9, {}),
}


@pytest.mark.parametrize("way", RESAVED)
def test_a_file_saved_another_way_gives_the_same_encoding(way):
    text, options = RESAVED[way]
    frame = pd.read_csv(io.StringIO(text), **options)
    model, reference = bare_model(frame), bare_model(CSV)
    assert model.get_layer("table").fingerprints() == reference.get_layer("table").fingerprints()
    same_arrays(reference.encode(frame[:ROWS]), reference.encode(CSV))
    same_arrays(reference.read_labels(frame[:ROWS]), reference.read_labels(CSV))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.to_csv(index=False, sep=";"), "sep=';'"),
        ("Report" + "," * (CSV.shape[1] - 1) + "\n" + CSV.to_csv(index=False), "skiprows="),
        ("sep=,\n" + CSV.to_csv(index=False), "skiprows="),
        (
            CSV.rename(columns=str.upper).to_csv(index=False),
            r"rename\(columns=\{'[A-Z]+': '[a-z]+'",
        ),
    ],
    ids=["semicolons", "title", "sep line", "capitals"],
)
def test_a_misread_header_names_its_cause_in_training_and_in_prediction(text, message):
    for use in (bare_model, bare_model(CSV).encode):
        with pytest.raises(ValueError, match=message):
            use(pd.read_csv(io.StringIO(text)))
