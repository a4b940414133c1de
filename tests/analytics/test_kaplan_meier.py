import math

import numpy as np
import pytest
from lifelines import KaplanMeierFitter
from lifelines.statistics import multivariate_logrank_test
from lifelines.utils import median_survival_times

from fedcore.analytics import KaplanMeier, NotEstimable
from fedcore.errors import InvalidInput
from tests.analytics.tables import codes, patients, result

TABLE = patients()


def test_curves_intervals_medians_and_the_log_rank_test_are_those_of_lifelines():
    fit = result(KaplanMeier("days", "died", by="ward"), TABLE)
    for group, rows in [(None, TABLE), *TABLE.groupby("ward")]:
        pooled, curve = KaplanMeierFitter().fit(rows.days, rows.died), fit.curve(group)
        times = pooled.timeline
        assert [curve.survival(t) for t in times] == pytest.approx(pooled.predict(times).tolist())
        ends = np.array([curve.interval(t) for t in times])
        assert ends == pytest.approx(pooled.confidence_interval_.to_numpy())
        assert curve.median == pooled.median_survival_time_
        assert curve.median_interval == (
            *median_survival_times(pooled.confidence_interval_).iloc[0],
        )
    test = multivariate_logrank_test(TABLE.days, TABLE.ward, TABLE.died)
    assert fit.log_rank.statistic == pytest.approx(test.test_statistic)
    assert (fit.log_rank.p_value, codes(fit)) == (pytest.approx(test.p_value), [])


def test_agreed_times_round_up_and_say_nothing_of_later():
    fit = result(KaplanMeier("days", "died", times=range(10, 61, 10)), TABLE)
    pooled = KaplanMeierFitter().fit(np.ceil(TABLE.days / 10) * 10, TABLE.died)
    assert [r["survival"] for r in fit.records()] == pytest.approx(
        pooled.predict(range(10, 61, 10)).tolist()
    )
    assert [r["at_risk"] for r in fit.records()][:2] == [400, (TABLE.days > 10).sum()]
    assert (fit.survival(9), math.isnan(fit.survival(61))) == (1, True)


def test_the_default_times_say_if_they_round():
    table = TABLE.assign(tenths=TABLE.days / 10, months=TABLE.days / 30.44)
    days, tenths, months = (
        result(KaplanMeier(t, "died"), table) for t in ("days", "tenths", "months")
    )
    assert (tenths.survival(3.3), codes(tenths)) == (days.survival(33), [])
    assert codes(months) == ["times-rounded"]
    assert months.median == pytest.approx(days.median / 30.44, abs=0.01)


def test_a_group_of_few_patients_gets_no_curve():
    table = TABLE.assign(ward=["z"] * 2 + list(TABLE.ward[2:]))
    with pytest.raises(NotEstimable, match="A group of 'ward' has too few rows"):
        result(KaplanMeier("days", "died", by="ward"), table)
    assert result(KaplanMeier("days", "died", by="ward"), table, min_cell=0).curve("z").rows == 2


def test_a_curve_is_asked_for_one_time():
    with pytest.raises(InvalidInput, match="one time"):
        result(KaplanMeier("days", "died"), TABLE).survival([30, 60])
