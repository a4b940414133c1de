import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore.data.tables.cells import as_text, readings


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (".7", 0.7),
        ("0,125", 0.125),
        ("1.234.567", 1234567),
        ("12,34,567.5", 1234567.5),
        ("1'234.5", 1234.5),
        ("12,5 €", 12.5),
        ("3.5-", -3.5),
        ("7 %", 0.07),
        ("\uff11\uff12\uff0e\uff15", 12.5),
        ("1900-03-01", 61),
        ("1 Mar 1900", 61),
        ("1900-03-01T08:00:00+02:00", 61.25),
        ("3/25/1900 6:00 PM", 85.75),
        ("12:00 am", 0),
    ],
)
def test_spellings_with_one_meaning(text, value):
    assert set(readings(text).values()) == {value}


@pytest.mark.parametrize(
    "text", ["1_2", "10²", "1.2.3", "1,23,4", "10-19", "2024-02-30", "-", "e5"]
)
def test_what_only_looks_like_a_number(text):
    assert readings(text) == {}


@given(st.floats(allow_nan=False) | st.integers(0, 10**6).map(lambda n: n / 1000))
def test_a_typed_number_survives_under_either_decimal_mark(number):
    assert set(readings(as_text(number)).values()) == {number}
