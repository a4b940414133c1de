"""GLM and Cox against statsmodels and lifelines on the pooled rows."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from lifelines import CoxPHFitter
from statsmodels.genmod import families

from fedcore import FedcoreWarning
from fedcore.analytics import GLM, BoostedTrees, Cox, Describe, KaplanMeier, NotEstimable
from fedcore.errors import InvalidInput
from fedcore.privacy import SecureAggregation
from tests.analytics.tables import by, codes, dealt, hospitals, patients, result

TABLE = patients()
TERMS = ["age", "ward", "dose", "smoker"]


def assert_as_statsmodels(fit, pooled):
    def term(name):
        name = re.sub(r"^C\((\w+).*\)\[", r"\1[", name).replace("Intercept", "intercept")
        return re.sub(r"\[T\.(.*?)(\.0)?\]", r"=\1", name)

    def named(series):
        return pytest.approx(series.rename(term).to_dict(), rel=1e-7, abs=1e-10)

    assert fit.coefficients == named(pooled.params)
    assert fit.standard_errors == named(pooled.bse)
    assert fit.p_values == named(pooled.pvalues)
    assert {term: high for term, (_, high) in fit.intervals.items()} == named(pooled.conf_int()[1])
    assert fit.rows == pooled.nobs


def glm(formula, table, family, **settings):
    return smf.glm(formula, table, family=family, **settings).fit(tol=1e-13)


def assert_as_lifelines(fit, table, time, event, **settings):
    pooled = CoxPHFitter().fit(
        table.dropna(), time, event, fit_options={"precision": 1e-12, "r_precision": 0}, **settings
    )
    assert fit.coefficients == pytest.approx(pooled.params_.to_dict(), abs=1e-7)
    assert fit.standard_errors == pytest.approx(pooled.standard_errors_.to_dict(), abs=1e-7)
    assert fit.log_likelihood == pytest.approx(pooled.log_likelihood_)


def test_a_linear_model_with_a_chosen_reference_and_gaps():
    fit = result(GLM("pressure", TERMS, reference={"ward": "C"}), TABLE)
    formula = "pressure ~ age + C(ward, Treatment('c')) + dose + smoker"
    assert_as_statsmodels(fit, pooled := smf.ols(formula, TABLE).fit())
    assert fit.rows_left_out == TABLE.dose.isna().sum() > 0
    assert (fit.references, fit.dispersion) == ({"ward": "c"}, pytest.approx(pooled.scale))


def test_a_logistic_model_has_the_same_bits_under_secure_aggregation():
    fit = result(job := GLM("ill", TERMS, family="binomial"), TABLE)
    table = TABLE.assign(ill=(TABLE.ill == "yes") * 1)
    pooled = glm("ill ~ age + ward + dose + smoker", table, families.Binomial())
    assert_as_statsmodels(fit, pooled)
    assert fit.deviance == pytest.approx(pooled.deviance)
    assert result(job, TABLE, privacy=SecureAggregation()).to_json() == fit.to_json()


def test_a_poisson_model_of_rates():
    fit = result(GLM("visits", ["age", "smoker"], family="poisson", exposure="years"), TABLE)
    pooled = glm("visits ~ age + smoker", TABLE, families.Poisson(), exposure=TABLE.years)
    assert_as_statsmodels(fit, pooled)
    assert (fit.deviance, codes(fit)) == (pytest.approx(pooled.deviance), [])
    assert codes(result(GLM("days", ["age"], family="poisson"), TABLE)) == ["overdispersed"]


def test_units_and_offsets_cost_no_precision():
    table = TABLE.assign(age=TABLE.age + 1.7e9, dose=TABLE.dose * 1e-12)
    plain, far = (result(GLM("ill", ["age", "dose"], "binomial"), t) for t in (TABLE, table))
    assert far.coefficients["age"] == pytest.approx(plain.coefficients["age"], rel=1e-9)
    assert far.standard_errors["dose"] == pytest.approx(plain.standard_errors["dose"] * 1e12)


@pytest.mark.parametrize("stratified", [True, False])
def test_cox_with_tied_times(stratified):
    table = TABLE.assign(days=TABLE.days / 30.44)[["days", "died", "age", "dose", "ward"]]
    fit = result(Cox("days", "died", ["age", "dose"], stratified=stratified), by(table, "ward"))
    pooled, strata = (table, ["ward"]) if stratified else (table.drop(columns="ward"), None)
    assert_as_lifelines(fit, pooled, "days", "died", strata=strata)
    assert codes(fit) == ["event-times-shared"] * (not stratified)


def test_the_indomethacin_trial(data_dir):
    table = pd.read_csv(path := data_dir / "indo-rct" / "indo_rct.csv")
    fit = result(GLM("outcome", ["rx"], family="binomial"), path, site_column="site")
    assert fit.coefficients["rx=1_indomethacin"] == pytest.approx(-0.705130, abs=1e-6)
    job = GLM("outcome", ["rx", "age", "gender", "risk"], family="binomial")
    pooled = table.assign(outcome=(table.outcome == "1_yes") * 1)
    assert_as_statsmodels(
        result(job, by(table, "site"), privacy=SecureAggregation()),
        glm("outcome ~ rx + age + gender + risk", pooled, families.Binomial()),
    )


def test_lung_cancer(data_dir):
    table = pd.read_csv(data_dir / "lung" / "lung.csv").fillna({"inst": 0})
    table, sites = table[["time", "status", "age", "sex", "inst"]], by(table, "inst")
    assert_as_lifelines(
        result(Cox("time", "status", ["age", "sex"]), sites), table, "time", "status", strata="inst"
    )
    shared = result(Cox("time", "status", ["age", "sex"], stratified=False), sites)
    assert_as_lifelines(shared, table.drop(columns="inst"), "time", "status")
    curve = result(KaplanMeier("time", "status"), sites)
    figures = curve.median, curve.survival(365), curve.standard_error(365)
    assert figures == pytest.approx((310, 0.409242, 0.035824), abs=1e-6)


def test_the_four_hospitals(data_dir):
    table, terms = hospitals(data_dir), ["age", "sex", "cp", "thalach", "exang", "oldpeak"]
    job = GLM("num", terms, "binomial", categorical=["cp"], positive=[1, 2, 3, 4])
    assert_as_statsmodels(
        result(job, by(table, "hospital"), privacy=SecureAggregation()),
        glm("ill ~ age + sex + C(cp) + thalach + exang + oldpeak", table, families.Binomial()),
    )


SMALL = patients(90, seed=1)
JOBS = [
    GLM("ill", TERMS, "binomial"),
    Cox("days", "died", ["age", "ward"], stratified=False),
    KaplanMeier("days", "died", by="ward"),
    Describe(["age", "dose", "ill"], by="ward", by_site=False),
]


@pytest.fixture(scope="module")
def at_one_site():
    trees = result(BoostedTrees("ill", TERMS, trees=3, bins=16), dealt(SMALL, 1)).model
    return [result(job, dealt(SMALL, 1)).records() for job in JOBS], trees


@settings(max_examples=3)
@given(st.lists(st.integers(1, 89), min_size=1, max_size=3, unique=True), st.sampled_from(TERMS))
def test_dealing_the_rows_to_other_sites_changes_nothing(at_one_site, cuts, order):
    table, ends = SMALL.sort_values(order), [0, *sorted(cuts), 90]
    sites = {n: table.iloc[ends[n] : ends[n + 1]] for n in range(len(cuts) + 1)}
    for job, expected in zip(JOBS, at_one_site[0], strict=True):
        found = result(job, sites).records()
        pd.testing.assert_frame_equal(pd.DataFrame(found), pd.DataFrame(expected), rtol=1e-9)
    assert result(BoostedTrees("ill", TERMS, trees=3, bins=16), sites).model == at_one_site[1]


RARE = np.where((TABLE.index % 20 == 0) & (TABLE.ill == "no") & (TABLE.died == 0), "z", TABLE.ward)
MORE = TABLE.assign(
    rare=RARE,
    telling=(TABLE.ill == "yes") + TABLE.years / 10,
    early=-TABLE.days,
    total=TABLE.age + 2 * TABLE.smoker,
    same=0.1,
    gaps=[1, 2, 4] + [np.nan] * 397,
    hospital=TABLE.index % 3,
    name=[f"p{n}x" for n in TABLE.index],
    never=0,
    counted=TABLE.visits * (RARE != "z"),
)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (GLM("ill", ["age", "rare"], "binomial"), "Separation: by 'rare=z', 'ill'"),
        (GLM("ill", ["age", "telling"], "binomial"), "Separation: by 'telling', 'ill'"),
        (GLM("counted", ["age", "rare"], "poisson"), "Separation: by 'rare=z', 'counted'"),
        (Cox("days", "died", ["age", "rare"]), "Separation: by 'rare=z', 'died'"),
        (Cox("days", "died", ["age", "early"]), "Separation: by 'early', 'died'"),
        (GLM("pressure", [*TERMS, "total"]), "'total' follows from 'age' and 'smoker'"),
        (GLM("pressure", ["age", "same"]), "'same' is the same in every"),
        (Cox("days", "died", ["age", "hospital"]), "'hospital' does not vary within any site"),
        (GLM("pressure", ["age", "gaps"]), "3 rows with every value.*'gaps' is missing in 397"),
        (GLM("never", ["age"], "binomial"), "'never' is the same in every"),
        (Cox("days", "never", ["age"]), "Too few complete rows have never = 1"),
        (GLM("ill", ["age"], "binomial", max_iterations=1), "not converged.*of 'age' still"),
    ],
)
def test_what_cannot_be_estimated_names_its_column(job, message):
    with pytest.raises(NotEstimable, match=message):
        result(job, MORE)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (GLM("ill", ["age"]), "'ill' holds text"),
        (GLM("ward", ["age"], "binomial"), "'ward' must have two values, but it has 'a', 'b' and"),
        (GLM("dose", ["age"], "binomial"), "'dose' must say yes or no"),
        (GLM("early", ["age"], "poisson"), "'early' has a negative value"),
        (GLM("pressure", ["name"]), "'name' has too many different values"),
        (GLM("pressure", ["ward"], reference={"ward": "q"}), "'ward' has no value 'q'"),
        (GLM("pressure", ["agee"]), "Site 'site0': .*'agee'.*'age'"),
        (Cox("early", "died", ["age"]), "'early' has a negative time"),
    ],
)
def test_columns_that_do_not_suit_their_part(job, message):
    with pytest.raises(InvalidInput, match=message):
        result(job, MORE)


def test_sites_may_spell_and_order_their_columns_differently():
    sites = dealt(TABLE)
    expected = result(job := GLM("ill", TERMS, "binomial"), sites).coefficients
    other = sites["site1"].assign(ward=lambda t: t.ward.str.upper(), ill=lambda t: t.ill + " ")
    sites["site1"] = other.rename(columns=str.title).iloc[:, ::-1]
    assert result(job, sites).coefficients == expected
    sites["site2"] = sites["site2"].assign(smoker=lambda t: t.smoker.map({0: "no", 1: "yes"}))
    with pytest.raises(InvalidInput, match="'smoker' holds text at 'site2' and numbers at 'site0'"):
        result(job, sites)


def test_a_site_without_a_complete_row_is_not_left_out_in_silence():
    sites = dealt(TABLE)
    sites["site0"] = sites["site0"].assign(age=lambda t: t.age.where(t.dose.isna()))
    assert codes(result(GLM("pressure", ["age", "dose"]), sites)) == ["site-unused"]


def test_a_frames_categories_are_categories_and_numpys_numbers_are_numbers():
    table = TABLE.assign(grade=np.arange(len(TABLE)) % 3 + 1)
    table = table.astype({"grade": "category", "died": "category"})
    job = GLM("died", ["age", "grade"], "binomial", max_iterations=np.int64(20))
    pooled = table.astype({"died": int})
    assert_as_statsmodels(
        result(job, table), glm("died ~ age + grade", pooled, families.Binomial())
    )
    with pytest.raises(InvalidInput, match="two columns named 'age'"):
        result(job, pd.concat([table, table.age], axis=1))


@pytest.mark.parametrize(("no", "yes"), [("living", "deceased"), (2, 1)])
def test_a_guess_of_the_value_that_means_yes_is_a_warning(no, yes):
    table = TABLE.assign(status=TABLE.died.map({0: no, 1: yes}))
    with pytest.warns(FedcoreWarning, match=f"'{no}' counts as yes and '{yes}' as no"):
        assert codes(result(Cox("days", "status", ["age"]), table)) == ["positive-guessed"]
    told = result(Cox("days", "status", ["age"], positive=yes), table)
    assert (told.events, codes(told)) == (TABLE.died.sum(), [])
