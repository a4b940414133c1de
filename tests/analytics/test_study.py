"""The port, and what a study has from the engine: events, resuming and failures."""

import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedcore import FedcoreWarning, events, open_run
from fedcore.analytics import GLM, Analysis, BoostedTrees, Cox, Study, arrays, query
from fedcore.errors import InvalidInput, RunFailed, RunMismatch, UnsoundMix
from fedcore.privacy import LocalDP, SecureAggregation
from tests.analytics.tables import codes, dealt, patients, result

TABLE = patients(120)
FAILURES = []


class Mean(Analysis, frozen=True):
    column: str

    def reads(self):
        return [self.column]

    @query
    def total(self, table):
        if len(table) == 20 and FAILURES:
            raise FAILURES.pop()
        return {"sum": table.numbers(self.column).sum()}

    async def run(self, sites):
        return float((await sites.sum(self.total))["sum"]) / sites.rows


@given(st.lists(st.floats(-1e40, 1e40).filter(lambda x: abs(x) > 1e-20), min_size=1, max_size=9))
def test_floats_add_up_as_fractions_do(values):
    parts = [arrays.as_sums({"x": each}) for each in (*values, 1e30, -1e30)]
    total = arrays.from_words(sum(map(arrays.to_words, parts)), parts[0])["x"]
    assert total == pytest.approx(float(sum(map(Fraction, values))), rel=1e-14, abs=0)


@pytest.mark.parametrize("privacy", [None, SecureAggregation()])
def test_a_study_asks_again_but_never_goes_on_without_a_site(privacy, tmp_path):
    sites = {"east": TABLE[:20], "north": TABLE[20:70], "west": TABLE[70:]}
    study = Study(Mean("age"), sites, privacy=privacy, run_dir=tmp_path)
    FAILURES[:] = [OSError("the disk is away")] * 4
    with pytest.raises(RunFailed, match=r"needs every site.*'east': OSError: the disk is away"):
        study.run()
    assert (study.run(), FAILURES) == (pytest.approx(TABLE.age.mean()), [])


@pytest.mark.anyio
@pytest.mark.parametrize(
    "job", [Cox("days", "died", ["age", "ward"]), BoostedTrees("ward", ["age", "dose"], 4, 2)]
)
async def test_a_study_that_is_stopped_again_and_again_gives_the_same_bytes(job, tmp_path):
    whole = result(job, TABLE)
    for stop_at in (3, 11, 16, 19):
        async with Study(job, dealt(TABLE), run_dir=tmp_path).start() as run:
            async for done in run.events(events.RoundCompleted):
                if done.round >= stop_at:
                    break
    for _ in range(2):  # The second has nothing left to ask.
        resumed = result(job, TABLE, run_dir=tmp_path)
        assert (resumed.to_json(), resumed.model) == (whole.to_json(), whole.model)
    with open_run(tmp_path) as store:
        assert len({each.round for each in store.events(events.RunStarted)}) > 2
        assert store.series("loss", "train") or store.series("log_likelihood", "train")


@pytest.mark.anyio
async def test_a_stopped_study_has_no_result():
    async with Study(Mean("age"), dealt(TABLE)).start(paused=True) as run:
        await run.stop()
        with pytest.raises(RunFailed, match="no result"):
            await run.result()


def test_a_folder_is_continued_only_by_the_same_job_on_the_same_rows(tmp_path):
    result(Mean("age"), TABLE, run_dir=tmp_path)
    renamed = dict(zip("abc", dealt(TABLE).values(), strict=True))
    for column, sites in (("days", TABLE), ("age", TABLE.assign(age=1)), ("age", renamed)):
        with pytest.raises(RunMismatch, match="cannot be continued"):
            result(Mean(column), sites, run_dir=tmp_path)


def test_a_warning_is_issued_logged_once_and_printed(tmp_path):
    table, seen = TABLE.assign(ward=["z"] * 3 + list(TABLE.ward[3:])), []
    for _ in range(2):
        with pytest.warns(FedcoreWarning, match="fewer than 5 rows have 'z'") as caught:
            fit = result(GLM("days", ["ward"]), table, run_dir=tmp_path, subscribers=[seen.append])
        assert (codes(fit), len(caught)) == (["small-category"], 1)
    assert "fewer than 5 rows have 'z'" in fit.table()
    assert sum(isinstance(event, events.WarningRaised) for event in seen) == 1
    kept = json.loads((tmp_path / "table.json").read_text())
    assert (kept["title"], kept["cells"][0][0]) == ("Linear regression of days", "Term")
    assert "fewer than 5 rows have 'z'" in kept["notes"][-1]


def test_names_stay_text_in_every_file(tmp_path):
    table = TABLE.assign(ward=TABLE.ward.map({"a": "a", "b": "b|<i>$x^$", "c": "c"}))
    fit = result(GLM("days", ["=age", "ward"]), table.rename(columns={"age": "=age"}))
    written = [path.name for path in fit.write(tmp_path)]
    assert written == ["result.md", "result.csv", "result.json", "forest.png"]
    assert "\n'=age," in (tmp_path / "result.csv").read_text()
    assert r"b\|\<i\>\$x^\$" in (tmp_path / "result.md").read_text()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: Study(GLM, dealt(TABLE)), InvalidInput, "takes a job"),
        (lambda: Study(Mean("age"), ["north"]), InvalidInput, "map each site"),
        (lambda: Study(Mean("age"), {}), InvalidInput, "from 1 to"),
        (lambda: Study(Mean("age"), {"a": TABLE[:0]}), InvalidInput, "Site 'a'.*no rows"),
        (lambda: Study(Mean(3), dealt(TABLE)), InvalidInput, "does not fit its annotation"),
        (
            lambda: Study(
                Mean("age"), dealt(TABLE), privacy=LocalDP(epsilon=1, delta=1e-5, clip=1)
            ),
            UnsoundMix,
            "would not cover",
        ),
        (lambda: GLM("y", ["x"], family="binomal"), InvalidInput, "Did you mean 'binomial'"),
        (lambda: GLM("y", ["x", "Y"]), InvalidInput, "named twice"),
        (lambda: GLM("y", ["x"], exposure="t"), InvalidInput, 'needs family="poisson"'),
        (lambda: Cox("t", "e", ["x"], reference={"z": 1}), InvalidInput, "reference cannot be 'z'"),
        (lambda: BoostedTrees("y", depth=0), InvalidInput, "depth must be"),
        (lambda: result(GLM("days", "age"), TABLE.assign(age=np.inf)), InvalidInput, "'age'"),
    ],
)
def test_a_mistake_names_its_fix(build, error, message):
    with pytest.raises(error, match=message):
        build()
