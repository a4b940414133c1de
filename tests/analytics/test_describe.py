import itertools
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import sampled_from
from scipy.optimize import linprog

from fedcore.analytics import Describe, suppression
from fedcore.privacy import SecureAggregation
from tests.analytics.tables import codes, dealt, patients, result

TABLE = patients()


def assert_as_pandas(columns, rows):
    for name, own in columns.items():
        values = rows[name].dropna()
        assert (own.count, own.missing) == (len(values), len(rows) - len(values))
        if own.counts:
            assert {k: n for k, n in own.counts.items() if n} == values.value_counts().to_dict()
            continue
        assert (own.mean, own.std) == pytest.approx((values.mean(), values.std()), rel=1e-9)
        whole = (values % 1 == 0).all()
        error = 1e-9 if whole else (values.quantile(0.75) - values.quantile(0.25)) / 50
        expected = values.quantile(list(own.quantiles)).to_dict()
        assert own.quantiles == pytest.approx(expected, abs=error)


def test_every_figure_is_that_of_pandas_overall_by_group_and_by_site():
    costs = np.exp(4 * np.random.default_rng(0).normal(size=400))
    table = TABLE.assign(cost=costs, year=2010 + TABLE.visits, debt=-TABLE.days, tiny=costs / 1e12)
    found = result(Describe(by="ward", quantiles=[0.1]), table, min_cell=0)
    assert list(found.columns) == [name for name in table if name != "ward"]
    assert_as_pandas(found.columns, table)
    for strata, parts in (
        (found.groups, table.groupby("ward")),
        (found.by_site, dealt(table).items()),
    ):
        for name, rows in parts:
            assert strata[name].rows == len(rows)
            assert_as_pandas(strata[name].columns, rows)


def test_under_secure_aggregation_no_site_is_shown_unless_asked():
    plain = result(job := Describe(["age", "ill"]), TABLE)
    masked = result(job, TABLE, privacy=SecureAggregation())
    assert (masked.by_site, len(plain.by_site)) == ({}, 3)
    assert_as_pandas(masked.columns, TABLE)


def test_a_small_cell_takes_another_with_it_in_every_form_of_the_result():
    table = pd.DataFrame({"blood": ["A"] * 60 + ["B"] * 37 + ["AB"] * 3 + ["O"] * 100})
    found = result(Describe(), table)
    assert found.columns["blood"].counts == {"A": 60, "AB": None, "B": None, "O": 100}
    assert {each.columns["blood"].counts["B"] for each in found.by_site.values()} == {None}
    assert not any("37" in text for text in (found.table(), found.to_csv(), found.to_json()))
    assert "Suppressed" in found.table()


def test_a_small_site_cannot_be_had_by_subtraction():
    sites = {"large": TABLE[:300], "middle": TABLE[300:397], "tiny": TABLE[397:]}
    found = result(Describe(["age"]), sites)
    shown = {name: (s.rows, s.columns["age"].mean) for name, s in found.by_site.items()}
    hidden = dict.fromkeys(("middle", "tiny"), (None, None))
    assert shown == {"large": (300, pytest.approx(TABLE.age[:300].mean())), **hidden}
    assert found.columns["age"].mean == pytest.approx(TABLE.age.mean())


def test_a_mean_that_would_count_a_few_rows_is_suppressed():
    table = TABLE.assign(hiv=[2, 2] + [1] * 398, rare=TABLE.smoker * (TABLE.ward != "a"))
    table.loc[table.index[table.ward == "a"][0], "rare"] = 1
    found = result(Describe(["hiv", "rare"], by="ward"), table)
    assert (found.columns["hiv"].mean, found.columns["hiv"].median) == (None, None)
    assert found.columns["rare"].mean == pytest.approx(table.rare.mean())
    assert [s.columns["rare"].mean is None for s in found.groups.values()].count(True) == 2


def test_names_never_leave_a_site_and_a_column_that_one_lacks_is_missing_there(tmp_path):
    sites = dealt(TABLE[["age", "dose"]].assign(name=[f"Person {n}x" for n in range(400)]))
    sites["site2"] = sites["site2"].drop(columns="dose")
    found = result(Describe(), sites, run_dir=tmp_path)
    assert (found.columns["name"].count, found.columns["name"].counts) == (400, {})
    assert found.by_site["site2"].columns["dose"].missing == 133
    assert sorted(codes(found)) == ["column-empty", "column-not-described"]
    assert len(json.loads(found.to_json())["warnings"]) == 2


@settings(max_examples=60)
@given(
    arrays(
        int,
        array_shapes(min_dims=2, max_dims=2, max_side=4),
        elements=sampled_from([0, 1, 2, 4, 6, 30]),
    )
)
def test_no_small_count_follows_from_what_is_shown(counts):
    """A linear program finds the least and the most that each hidden cell could be."""
    sizes = counts.sum(1)
    hidden_strata = suppression.hidden_in_line(sizes, 5)
    hidden = suppression.hidden_in_table(counts, hidden_strata, 5)
    hidden_totals = suppression.hidden_in_line(counts.sum(0), 5)
    cells = np.eye(counts.size).reshape(-1, *counts.shape)
    known = np.vstack(
        [
            cells[:, ~hidden].T,
            cells.sum(2)[:, ~hidden_strata].T,
            cells.sum(1)[:, ~hidden_totals].T,
            np.ones(counts.size),
        ]
    )
    for place in itertools.compress(range(counts.size), suppression.is_small(counts, 5).flat):
        assert hidden.flat[place]
        if counts.sum() >= 5:
            aims = cells[place].ravel(), -cells[place].ravel()
            least, most = (linprog(a, A_eq=known, b_eq=known @ counts.ravel()).fun for a in aims)
            assert -most - least > 0.5 or min(counts.shape) == 1


def test_codes_that_look_like_one_number_stay_apart(tmp_path):
    (path := tmp_path / "codes.csv").write_text("icd,n\n" + "250.1,1\n250.10,2\n" * 6)
    found = result(Describe(["icd"], categorical=["icd"]), {"north": path})
    assert found.columns["icd"].counts == {"250.1": 6, "250.10": 6}
