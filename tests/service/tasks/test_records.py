"""Records as JSON and as CSV give scikit-learn's own scores."""

import json
import unicodedata

import numpy as np
import pytest

from tenserve.errors import InvalidRequest, SetupError
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.csv_file import CsvFile
from tenserve.tasks.records import Records
from tenserve_engine import load
from tests.support.oracle import parse
from tests.support.pipelines import COLUMNS, RECORDS, ROWS, as_csv

CLEAN = as_csv()
MATRIX = "g (float[n, 3] x) => (float[n, 3] y) { y = Identity(x) }"


@pytest.fixture(scope="module")
def churn(pipeline):
    return load(pipeline[0])


def predict(model, given, **config):
    records = Records(model, TaskConfig(**config))
    if isinstance(given, list):
        steps = records.from_json(json.dumps(given).encode())
    else:
        steps = records.from_csv(CsvFile(given.encode() if isinstance(given, str) else given))
    return [row for step in steps for row in step.finish(model.run(step.inputs))]


def respelled(spell, **dialect):
    rows = [[spell(x) if isinstance(x, int | float) else x for x in row] for row in ROWS]
    return as_csv(rows, **dialect)


FORMS = {
    "records": RECORDS,
    "rows": ROWS,
    "keys in another case and order": [{k.upper(): r[k] for k in COLUMNS[::-1]} for r in RECORDS],
    "other keys": [record | {"id": [index]} for index, record in enumerate(RECORDS)],
    "NaN": [[np.nan if cell is None else cell for cell in row] for row in ROWS],
    "numbers as text": [[None if x is None else str(x) for x in row] for row in ROWS],
    "csv": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "windows-1252": CLEAN.encode("cp1252"),
    "unicode text": as_csv(delimiter="\t").encode("utf-16"),
    "old line ends": CLEAN.replace("\r\n", "\r"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "spaces": CLEAN.replace("gold", " gold ").replace("Age,", "Age , "),
    "title and empty rows": "Customers, May,,,\r\n,,,,\r\n" + CLEAN + ",,,,\r\n\r\n",
    "index column": as_csv([[i, *row] for i, row in enumerate(ROWS)], ["", *COLUMNS]),
    "NA": as_csv([["NA" if cell is None else cell for cell in row] for row in ROWS]),
    "decimal commas": "sep=;\r\n" + respelled(lambda x: str(x).replace(".", ","), delimiter=";"),
    "thousands": respelled(lambda x: f"${x:,.2f}".replace("$-", "−$")),
    "thousands points": respelled(lambda x: f"{x:,}".translate({44: 46, 46: 44}), delimiter=";"),
}


@pytest.mark.parametrize("given", FORMS.values(), ids=FORMS)
def test_every_form_gives_scikit_learns_scores(pipeline, churn, given):
    _, labels, scores = pipeline
    predictions = predict(churn, given)
    assert [row["output_label"] for row in predictions] == labels
    found = [list(row["output_probability"].values()) for row in predictions]
    np.testing.assert_allclose(found, scores, atol=1e-6)


def changed(**cells):
    return [RECORDS[0], RECORDS[0] | cells]


REFUSALS = {
    "row 2 (instances[1]), column 'Age': 'old' is not a number": changed(Age="old"),
    "column 'Age': 1e+39 is beyond what float32 can hold": changed(Age=1e39),
    "column 'Age': [1, 2] is not a number": [[[1, 2], *ROWS[0][1:]]],
    "column 'visits': the value is missing": changed(visits=None),
    "column 'visits': 1.5 is not a whole number": changed(visits=1.5),
    "column 'plan': {} is not text": changed(plan={}),
    "more than one column for 'Annual_Income'": changed(**{"Annual-Income": 1}),
    "row 2 (instances[1]) has no column 'plan'": [RECORDS[0], dict(list(RECORDS[0].items())[:4])],
    "the model takes 5 values, not 4": [ROWS[0][:4]],
    "row 3 (line 4), column 'Age': '#DIV/0!' is not a number": CLEAN.replace("\n61", "\n#DIV/0!"),
    "'61%' is a percentage": CLEAN.replace("\n61", "\n61%"),
    "'inf' is not a number": CLEAN.replace("\n61", "\ninf"),
    "'6,1' is not a number, where the decimal mark is '.'": CLEAN.replace("\n61", '\n"6,1"'),
    "'1.234' could be 1.234 or 1234": as_csv([[1, "1.234", 1, "", ""]], delimiter=";"),
    "line 3 has 6 cells": CLEAN.replace('"', ""),
    "line 6 has 2 cells": CLEAN[: CLEAN.index("000,7")],
    "line 3 has a quote out of place": CLEAN.replace('Texas"', "Texas"),
    "the CSV has no column 'visits'; it has 'Age'": CLEAN.replace("visits", "trips"),
    "the CSV is empty": "\r\n",
    "save the sheet as CSV": b"PK\x03\x04",
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_bad_cell_or_table_is_named(churn, cause):
    with pytest.raises(InvalidRequest) as caught:
        predict(churn, REFUSALS[cause])
    assert cause in str(caught.value)


def test_rows_keep_their_order_and_their_numbers_across_blocks():
    model, rows = load(parse(MATRIX)), [[index, 0, 1] for index in range(2500)]
    assert [row["y"][0] for row in predict(model, rows)] == list(range(2500))
    with pytest.raises(InvalidRequest, match=r"row 2501 \(line 2502\), column 'b'"):
        predict(model, as_csv([*rows, [1, "x", 1]], "abc"))


@pytest.mark.parametrize("width", ["3", "k"])
@pytest.mark.parametrize(
    ("given", "columns"),
    [
        ([[1.5, None, 3]], {}),
        ("1.5,,3", {}),
        ("1,5;;3", {}),
        ("Wines\n\na,b,c\n1.5,,3", {}),
        (",0,1,2\n7,1.5,,3", {}),
        ([{"C": 3, "a": 1.5, "b": None, "id": 7}], ["a", "b", "c"]),
        ("c,id,b,a\n3,7,,1.5", {"x": ["a", "b", "c"]}),
    ],
)
def test_a_matrix_takes_rows_or_named_columns(width, given, columns):
    (row,) = predict(load(parse(MATRIX.replace("3", width))), given, columns=columns)
    np.testing.assert_equal(row["y"], [1.5, np.nan, 3])


@pytest.mark.parametrize("given", [[{"a": 1, "b": 2, "c": 3}], "id,a,b,c\n7,1,2,3"])
def test_columns_of_a_matrix_are_never_guessed(given):
    with pytest.raises(InvalidRequest, match="name its columns in the model's TOML file"):
        predict(load(parse(MATRIX)), given)


def test_named_columns_must_fit():
    with pytest.raises(SetupError, match="2 columns are named"):
        predict(load(parse(MATRIX)), [], columns=["a", "b"])


def test_a_model_for_one_row_runs_once_for_each():
    model = load(parse("g (float[1, 2] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }"))
    assert predict(model, [[1, 2], {"x": [3, 4]}]) == [{"y": 3}, {"y": 7}]
