"""What Arrow does to whole columns equals what Python does to each cell."""

import signal
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore.data import TableOptions, load
from fedcore.data.tables import cells, conversion
from fedcore.data.tables.delimited import DelimitedText
from fedcore.data.tables.grid import Grid
from fedcore.errors import InvalidInput
from tests.data.samples import joined, noted, save

NUMBERS = st.lists(st.sampled_from([*"0179.,- e$%", "123", "000"]), max_size=7).map("".join)
MOMENTS = st.builds(
    lambda moment, end, zone: moment.isoformat()[:end] + zone,
    st.datetimes(datetime(1600, 1, 1), datetime(2300, 1, 1)),
    st.sampled_from([10, 16, 19, 22, 26]),
    st.sampled_from(["", "", "Z", "-03:30"]),
)
CELLS = (NUMBERS | MOMENTS | st.sampled_from(["2023-02-29", "NA", "1 Mar 2020"])).map(str.strip)


@settings(max_examples=150)
@given(st.lists(CELLS, min_size=1, max_size=6))
def test_readings(texts):
    expected = [
        [cells.readings(text).get(way, np.nan) for text in texts] for way in conversion.WAYS
    ]
    np.testing.assert_array_equal(conversion.readings(conversion.as_texts(texts)), expected)
    for mark, values in zip(".,", expected, strict=False):
        for text, value in zip(texts, values, strict=True):
            if (plain := conversion.plain_numbers(conversion.as_texts([text]), mark)) is not None:
                assert plain[0] == value or np.isnan(value)
                assert np.isnan(plain[0]) == np.isnan(value) or "e" in text


PIECES = [*'a1 \t\n\n,,,;"é', '"a,b"', '"a\nb"', '""', "a,1\n", '"a""b",']


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=14), st.sampled_from(",\t "))
def test_splitting(pieces, separator):
    text = DelimitedText("".join([*pieces, "\nz"]).encode(), separator, "t")

    def rows(grid):
        filled = grid.take(~grid.blank)
        return [filled.row(n) for n in range(len(filled.lines))], filled.sizes.tolist()

    assert rows(text.grid(2)) == rows(Grid.of_rows(text.rows(), 2))


@pytest.mark.parametrize(
    "values",
    [
        [" a", None, "b"],
        [True, None, False],
        [2**62 + 1, None, 2**62],
        [date(2024, 1, 31), None],
        [datetime(2024, 1, 31, 12, tzinfo=UTC), None],
        [Decimal("1.250"), None],
        [b"a", None],
        [[1, 2], None],
        [None, None],
    ],
    ids=str,
)
def test_typed_columns(values):
    expected = list(map(cells.as_text, values))
    assert conversion.as_cells(values).to_pylist() == expected
    assert conversion.as_cells(pyarrow.chunked_array([values])).to_pylist() == expected


def test_a_table_that_is_larger_than_its_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", None)
    rows = [f"R{n},{n % 97 / 8},{n % 2}" for n in range(30_000)]
    rows[25_000:25_000] = ['"two\nlines",1,0', "# remark", "", "code,x,y", "R,?,1"]
    path = save(tmp_path / "t.csv", "\n".join(["code,x,y", *rows, "Total,9,9"]))
    data = load(path, label="y", clients=1, test_fraction=0, normalize="none")
    assert (data.examples, data.preprocessing.input_names) == (30_002, ("x", "x is missing"))
    assert joined(data)[0][-1].tolist() == [29_999 % 97 / 8, 0]
    assert noted(data, "line 25004 ('# remark')", "line 25006 ('code')", "line 30008 ('Total')")

    save(path, path.read_text().replace("R,?,1", "R,lost,1"))
    with pytest.raises(InvalidInput, match="line 25007, column 'x': 'lost' is not a number"):
        load(path, label="y")
    assert load(path, label="y", table=TableOptions(missing=["lost"])).examples == 30_002


def test_a_row_may_be_longer_than_a_cell(tmp_path):
    rows = [["x", "a", "b", "y"], *([n, "a" * 70_000, "b" * 70_000, n % 2] for n in range(3))]
    assert load(save(tmp_path / "t.csv", rows), label="y").examples == 3
