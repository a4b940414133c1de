"""One table, saved in many ways, must give the very same tensors."""

import csv
import gzip
import json
import unicodedata
from datetime import date

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from fedcore.data import TableOptions, load
from fedcore.errors import InvalidInput
from tests.data.samples import HEADER, as_csv, assert_same, noted, patients, save

ROWS = patients()
TABLE = [HEADER, *ROWS]
CLEAN = as_csv(TABLE)
SWAP_MARKS = str.maketrans(",.", ".,")


def respelled(kind, spell):
    return [HEADER] + [[spell(v) if isinstance(v, kind) else v for v in row] for row in ROWS]


def continental(number):
    return f"{number:,}".translate(SWAP_MARKS)


DECIMAL_COMMA = respelled(float, lambda number: str(number).replace(".", ","))
VARIANTS = {
    "semicolons": as_csv(TABLE, delimiter=";"),
    "tabs": as_csv(TABLE, delimiter="\t"),
    "bars": as_csv(TABLE, delimiter="|"),
    "spaces": as_csv(respelled(type(None), lambda _: "NA"), delimiter=" "),
    "space after separator": as_csv(TABLE, delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "separator hint": "sep=:\n" + as_csv(TABLE, delimiter=":"),
    "closing separator": CLEAN.replace("\n", ",\n"),
    "closing separator below the header": as_csv([HEADER, *([*row, ""] for row in ROWS)]),
    "decimal comma": as_csv(DECIMAL_COMMA, delimiter=";"),
    "decimal comma in quotes": as_csv(DECIMAL_COMMA),
    "thousands commas": respelled(float, "{:,}".format),
    "thousands points": as_csv(respelled(float, continental), delimiter=";"),
    "thousands spaces": respelled(float, lambda n: continental(n).replace(".", "\u202f")),
    "currency and brackets": respelled(float, lambda n: f"${n}" if n > 0 else f"(${-n})"),
    "typographic minus": respelled(float, lambda n: str(n).replace("-", "\u2212")),
    "exponents": respelled(int | float, "{:.10E}".format),
    **{
        f"missing as {s}": respelled(type(None), lambda _, s=s: s)
        for s in ["?", "NA", "-", "#DIV/0!"]
    },
    **{name: CLEAN.encode(name) for name in ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"]},
    **{name: CLEAN.encode(name) for name in ["cp1252", "mac_roman", "cp850"]},
    "separate accents": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": CLEAN.replace("\n", "\n\n  \n,,,,,,\n"),
    "header case": [[f" {name.upper().replace('_', ' ')} " for name in HEADER], *ROWS],
    "header as a comment": "# " + CLEAN,
    "no header": ROWS,
    "no header, decimal comma": as_csv(DECIMAL_COMMA[1:], delimiter=";"),
    "no header, title": "Ward 3\n" + as_csv(ROWS),
    "no header, title with both signs": "Ward 3; spring, 2024\n"
    + as_csv(DECIMAL_COMMA[1:], delimiter=";"),
    "numbers for names": [list(range(7)), *ROWS],
    "title": "Ward 3, spring\n\n" + CLEAN,
    "padded title": "Ward 3,,,,,,\nRows,40,,,,,\n" + CLEAN,
    "group names": [["who", "who", "care", "care", "where", "when", "what"], *TABLE],
    "units": [HEADER, ["", "years", "mg", "$", "", "", "-"], *ROWS],
    "totals": [*TABLE, ["Total", 2000, 1.5, 99, "", "", 40], ["Source: ward 3"]],
    "header twice": [HEADER, *ROWS[:20], HEADER, *ROWS[20:]],
    "value case": CLEAN.replace(",ill\n", ", ILL.\n", 2),
    "day first": respelled(date, "{:%d/%m/%Y}".format),
    "month first": respelled(date, lambda day: f"{day.month}/{day.day}/{day:%y}"),
    "date with dots": respelled(date, "{:%d.%m.%Y} 00:00".format),
    "date in words": respelled(date, "{:%B %d, %Y}".format),
    "date serials": respelled(date, lambda day: (day - date(1899, 12, 30)).days),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load(save(tmp_path_factory.mktemp("clean") / "t.csv", CLEAN), label="outcome")


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_result(name, clean, tmp_path):
    path = save(tmp_path / "t.csv", VARIANTS[name])
    unnamed = name.startswith("no header") or name == "numbers for names"
    for label in [7] if unnamed else [7, "Outcome"]:
        assert_same(load(path, label=label), clean)


@pytest.mark.parametrize(
    "rows",
    [
        [row[::-1] for row in TABLE],
        [[*HEADER, "site"], *([*row, "north"] for row in ROWS)],
        [["", *HEADER], *([n, *row] for n, row in enumerate(ROWS))],
        [HEADER, *([n, *row] for n, row in enumerate(ROWS, start=1))],
    ],
    ids=["reversed", "constant column", "pandas index", "R row names"],
)
def test_other_columns_change_nothing(rows, clean, tmp_path):
    assert_same(load(save(tmp_path / "t.csv", rows), label="outcome"), clean)


def test_skipped_lines_are_named(tmp_path):
    data = load(save(tmp_path / "t.csv", "Ward 3\n" + as_csv(VARIANTS["totals"])), label=7)
    assert noted(data, "line 1 ('Ward 3')", "line 43 ('Total')", "line 44 ('Source: ward 3')")


def test_parquet_and_json(clean, tmp_path):
    records = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "t.parquet")
    save(tmp_path / "t.json", json.dumps(records, default=str))
    save(tmp_path / "t.jsonl", "\n".join(json.dumps(record, default=str) for record in records))
    for name in ("t.parquet", "t.json", "t.jsonl"):
        assert_same(load(tmp_path / name, label="outcome"), clean)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "sheets",
    [
        {"data": TABLE},
        {"data": [["Ward 3"], [], *([None, *row] for row in TABLE)]},
        {"notes": [["Exported in spring"]], "data": TABLE, "empty": []},
        {"data": [[*row[:3], str(row[3]).replace(".", ","), *row[4:]] for row in TABLE]},
    ],
    ids=["plain", "title and margin", "other sheets", "decimal commas as text"],
)
def test_workbooks(sheets, clean, tmp_path):
    assert_same(load(workbook(tmp_path / "t.XLSX", **sheets), label="outcome"), clean)


def test_twin_sheets_need_a_choice(clean, tmp_path):
    path = workbook(tmp_path / "t.xlsx", spring=TABLE[:9], autumn=TABLE)
    with pytest.raises(InvalidInput, match=r"'spring' and 'autumn'.*`sheet`"):
        load(path, label="outcome")
    for sheet in ("Autumn", 2):
        assert_same(load(path, label="outcome", table=TableOptions(sheet=sheet)), clean)


@pytest.mark.parametrize(
    ("encoding", "labels"),
    [
        ("cp1251", ("болен гриппом", "совершенно здоров")),
        ("shift_jis", ("かぜをひいて、ねつがあります", "とても健康で、元気にしています")),
    ],
)
def test_other_scripts_keep_their_labels(encoding, labels, tmp_path):
    text = as_csv([["x", "y"], *([n % 7, labels[n % 2]] for n in range(60))])
    data = load(save(tmp_path / "t.csv", text.encode(encoding)), label="y")
    assert data.labels == labels
    assert noted(data, "not UTF-8")
    told = load(tmp_path / "t.csv", label="y", table=TableOptions(encoding=encoding))
    assert told.labels == labels
    assert not noted(told, "not UTF-8")
