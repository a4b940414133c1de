"""Studies over HTTP, at sites that have a policy."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from msgspec import structs
from torch import nn

from fedcore import executors
from fedcore.analytics import (
    GLM,
    BoostedTrees,
    Cox,
    Describe,
    Evaluate,
    KaplanMeier,
    Study,
    StudySite,
)
from fedcore.analytics.site_table import DisclosureLimits, SiteTable
from fedcore.data.typed import TypedTable
from fedcore.errors import PolicyRefused, RunFailed
from fedcore.privacy import LocalDP, SecureAggregation
from fedcore_adapters.http import SitePolicy, join
from tests.adapters.http.rig import NAMES, TOKENS, Rig
from tests.analytics.tables import codes, dealt, patients, result
from tests.analytics.test_study import Mean

TABLE = patients(600).assign(hiv=0, risk=lambda table: table.years / 3)
SITES = dict(zip(NAMES, dealt(TABLE).values(), strict=True))
CAREFUL = SitePolicy(min_rows=20, min_cell=5, withhold=["hiv"])
MASKED = SitePolicy(min_rows=20, min_cell=5, require=["SecureAggregation"])


@pytest.fixture
def consortium(tmp_path):
    """Start standing sites, and get a function that runs a study at them."""
    with Rig() as rig:
        url = rig.serve(coordinator := rig.coordinator())

        def start(policy, tables=SITES, **settings):
            for name, table in tables.items():
                own = {"token": TOKENS[name], "state_dir": tmp_path / name, "standing": True}
                own |= {"setup": StudySite(table, **settings), "executor": executors.InProcess()}
                rig.spawn(partial(join, url, policy=policy, **own))
            return lambda job, **more: Study(job, list(tables), executor=coordinator, **more).run()

        yield start


def test_sites_give_the_simulations_bytes_and_keep_a_record(consortium, tmp_path):
    run = consortium(CAREFUL)
    trees = result(BoostedTrees("ill", ["age"], trees=1), SITES)
    assert run(job := Cox("days", "died", ["age"])).to_json() == result(job, SITES).to_json()
    assert run(Evaluate(trees)).auc == pytest.approx(result(Evaluate(trees), SITES).auc, abs=0.02)
    assert "hiv" not in run(Describe(by_site=False)).columns
    log = "".join(path.read_text() for path in (tmp_path / "east").glob("audit*.jsonl"))
    assert all(
        word in log for word in ("words/score_histograms", "words/site_likelihood", "Describe")
    )


def test_small_counts_go_only_into_a_masked_sum(consortium):
    run = partial(consortium(MASKED), privacy=SecureAggregation())
    trees = run(job := BoostedTrees("died", ["age", "dose"], trees=1, depth=2))
    assert trees.model == result(job, SITES).model
    job = Evaluate(scores="risk", label="died", by_site=False)
    assert run(job).to_json() == result(job, SITES).to_json()
    assert codes(run(structs.replace(job, by_site=True))) == ["counts-rounded"]
    with pytest.raises(RunFailed, match=r"min_cell.*single patients"):
        run(Cox("days", "died", ["age"], stratified=False), privacy=SecureAggregation())


def test_without_masks_a_site_rounds_or_holds_back_and_the_result_says_so(consortium):
    east = SITES["east"].assign(ward=["a"] * 100 + ["b"] * 98 + ["c"] * 2)
    run, pooled = consortium(CAREFUL, tables := SITES | {"east": east}), pd.concat(tables.values())
    found = run(Describe(["ward", "age"]))
    assert found.columns["ward"].counts == {"a": (pooled.ward == "a").sum(), "b": None, "c": None}
    assert found.columns["age"].mean == pytest.approx(pooled.age.mean())
    assert "cells-held-back" in codes(found)
    rounded, exact = run(job := KaplanMeier("days", "died")), result(job, tables)
    assert codes(rounded) == ["counts-rounded"]
    assert 0 < abs(rounded.survival(30) - exact.survival(30)) < 0.02
    with pytest.raises(RunFailed, match=r"'east'.*a count of .*ward.* would be below 5"):
        run(GLM("ill", ["ward"], "binomial"))


@pytest.mark.parametrize(
    ("policy", "job", "message"),
    [
        (CAREFUL, GLM("ill", ["HIV"], "binomial"), "withhold.*'HIV'"),
        (CAREFUL, BoostedTrees("ill", ["age"]), "min_cell.*SecureAggregation"),
        (CAREFUL, Mean("age"), "does not have or allow the job 'Mean'"),
        (MASKED, Describe(), "no SecureAggregation"),
        (SitePolicy(min_rows=198), GLM("age", ["dose"]), "fewer than 198 complete rows"),
        (SitePolicy(privacy=LocalDP(epsilon=1, delta=1e-5, clip=1)), Describe(), "asks for noise"),
    ],
)
def test_a_refusal_ends_the_study_and_names_the_rule(consortium, policy, job, message):
    with pytest.raises(RunFailed, match=message):
        consortium(policy)(job)


def test_a_site_evaluates_only_the_torch_model_that_it_was_given(consortium):
    own, other = nn.Linear(1, 1), nn.Linear(1, 1)
    own.load_state_dict({"weight": torch.tensor([[0.05]]), "bias": torch.tensor([-3.0])})
    run = consortium(SitePolicy(), model=own, jobs=[Evaluate, Mean])
    job = Evaluate(own, label="ill", predictors=["age"], positive="yes")
    assert run(job).to_json() == result(job, SITES).to_json()
    assert run(Mean("age")) == pytest.approx(TABLE.age.mean())
    with pytest.raises(RunFailed, match="not given the model"):
        run(Evaluate(other, label="ill", predictors=["age"], positive="yes"))


def test_rounding_keeps_the_total_and_leaves_no_small_count():
    table = SiteTable(TypedTable({}, 0, ()), DisclosureLimits(min_cell=5))
    counts = np.random.default_rng(0).poisson(0.8, (200, 30))
    rounded = table.rounded(counts, "rows")
    assert (rounded.sum(1) == counts.sum(1)).all()
    assert set(rounded.flat).isdisjoint(range(-9, 0)) and set(rounded.flat).isdisjoint(range(1, 5))
    assert np.abs(rounded.cumsum(1) - counts.cumsum(1)).max() < 7
    with pytest.raises(PolicyRefused, match="a count of deaths would be below 5"):
        table.rounded(np.array([1, 0, 2]), "deaths")
