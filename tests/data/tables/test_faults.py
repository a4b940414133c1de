"""Tables that are broken or ambiguous get a message that names the place and the fix."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcore.data import TableOptions, load
from fedcore.errors import InvalidInput, MissingExtra
from tests.data.samples import HEADER, as_csv, joined, patients, save

CLEAN = as_csv([HEADER, *patients(12)])


def values(path, **options):
    data = load(
        path, label="y", clients=1, test_fraction=0, normalize="none", table=TableOptions(**options)
    )
    return joined(data)[0][:, 0].tolist()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("x,y\n", "no rows of data"),
        ("x,z,y\n1,2,a\n3,b\n5,6,a\n", "line 3 has 2 cells where most rows have 3"),
        ("x,y\n1,a\n2,5,b\n3,a\n", "line 3 has 3 cells where most rows have 2"),
        ("x,y\n1,5,a\n2,5,b\n7,5,a\n", "line 1 has 2 cells where most rows have 3"),
        ("x,y\n1,a\n2,b\n3,a\nabout 4,b\n5,a\n", "line 5, column 'x': 'about 4' is not a number"),
        (as_csv([["x", "y"], *([f"{n} kg", n % 2] for n in range(9))]), "'0 kg' .* with a unit"),
        ("x,y,y\n1,a,a\n2,b,b\n", "two columns named 'y'"),
        ("x,yy\n1,a\n2,b\n", "no column 'y'.*Did you mean 'yy'"),
        ("x,y\n1,a\n2,a\n", "'y' is always a"),
        ("x,y\n1,\n2,?\n", "No row .* has a value for the label 'y'"),
        ("x,y\n1,a\n1,b\n", "no column to learn from.*never vary: 'x'"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1\x08\2\0\0\0\x90wS\xde", "not a table"),
        (b"PK\x03\x04 broken", "cannot be opened as a workbook"),
        (b"PAR1\x00 broken", "damaged Parquet"),
        (b"\x1f\x8b broken", "damaged"),
    ],
)
def test_the_message_names_the_cause(content, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        load(save(tmp_path / "t.csv", content), label="y")


def test_an_ambiguous_number_needs_an_option_or_another_number(tmp_path):
    path = save(tmp_path / "t.csv", "x;y\n1,250;a\n2,500;b\n")
    with pytest.raises(InvalidInput, match=r"line 2, column 'x': '1,250' can mean 1250 or 1\.25"):
        values(path)
    assert values(path, decimal=",") == [1.25, 2.5]
    assert values(path, decimal=".") == [1250, 2500]
    assert values(save(path, "x;y\n1.250;a\n2,5;b\n")) == [1250, 2.5]
    assert values(save(path, "x;z;y\n1.250;9999,5;a\n2.500;9999,5;b\n")) == [1250, 2500]


def test_an_ambiguous_date_needs_an_option(tmp_path):
    path = save(tmp_path / "t.csv", "x,y\n01/02/2024,a\n01/03/2024,b\n")
    with pytest.raises(InvalidInput, match=r"line 2.*'01/02/2024'.*day-first"):
        values(path)
    assert values(path, dates="day-first") == [45323, 45352]
    assert values(path, dates="month-first") == [45293, 45294]


def test_text_alone_may_not_show_its_header(tmp_path):
    path = save(tmp_path / "t.csv", "red,a\nblue,b\n")
    with pytest.raises(InvalidInput, match="header=true or header=false"):
        load(path, label=2)
    assert load(path, label=2, table=TableOptions(header=False)).examples == 2


@pytest.mark.parametrize("top", ["400,410,420,y", "Ward,3,May,2024\nw,x,z,y"])
def test_a_header_is_found_with_no_name_to_look_for(top, tmp_path):
    rows = [[n / 7, n % 5, n % 3, "ab"[n % 2]] for n in range(20)]
    data = load(save(tmp_path / "t.csv", f"{top}\n{as_csv(rows)}"), label=4)
    assert (data.examples, data.labels) == (20, ("a", "b"))


def test_a_title_can_look_like_a_short_header(tmp_path):
    path = save(tmp_path / "t.csv", "Ward,spring\n4,5,a\n2,6,b\n9,7,a\n")
    with pytest.raises(InvalidInput, match=r"line 1.*header=false"):
        load(path, label=3)
    assert load(path, label=3, table=TableOptions(header=False)).examples == 3


def test_own_signs_for_missing(tmp_path):
    path = save(tmp_path / "t.csv", "x,y\n1,a\n-9.0,b\n3,a\nrefused,b\n5,a\n")
    assert values(path, missing=(-9, "Refused")) == [1, 3, 3, 3, 5]


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("closing", ["", '"'])
def test_stray_quotes_swallow_no_rows(separator, closing, tmp_path):
    texts = ["good", '"bad', "good", "bad", f"bad{closing}", "good", "bad", "good"]
    lines = ["x,y", *(f"{text},{'ab'[n % 2]}" for n, text in enumerate(texts))]
    path = save(tmp_path / "t.csv", "\n".join(lines).replace(",", separator))
    assert load(path, label="y").examples == len(texts)


def test_a_quoted_line_break_stays_in_its_cell(tmp_path):
    rows = [["x", "y"], ["one, two\nthree", "a"], *([["good", "a"], ["bad", "b"]] * 3)]
    assert load(save(tmp_path / "t.csv", rows), label="y").examples == 7


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(MissingExtra, match="tables"):
        load(save(tmp_path / "t.xlsx", b"PK\x03\x04"), label=1)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.integers(0, len(CLEAN)),
            st.integers(0, 40),
            st.text(',;\t\n\r" .#-e9\0é', max_size=4),
        ),
        max_size=4,
    ),
    st.sampled_from(["outcome", 7, 2]),
)
def test_a_damaged_table_loads_finite_or_is_refused(tmp_path_factory, edits, label):
    text = CLEAN
    for start, length, new in edits:
        text = text[:start] + new + text[start + length :]
    try:
        data = load(save(tmp_path_factory.getbasetemp() / "damaged.csv", text), label=label)
    except InvalidInput:
        return
    assert all(side.isfinite().all() for side in joined(data))
