"""Made-up patients, and ways to deal them to sites."""

import numpy as np
import pandas as pd

from fedcore.analytics import Study

HEART = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num".split()  # noqa: SIM905


def patients(rows=400, seed=0):
    draw = np.random.default_rng(seed)
    age, ward = draw.normal(60, 12, rows).round(), draw.choice(["a", "b", "c"], rows)
    dose, smoker = draw.lognormal(0, 0.6, rows).round(2), draw.integers(0, 2, rows)
    risk = (age - 60) / 20 + 0.7 * smoker - 0.5 * (ward == "b")
    years = draw.uniform(0.5, 3, rows)
    return pd.DataFrame(
        {
            "age": age,
            "ward": ward,
            "dose": np.where(draw.random(rows) < 0.05, np.nan, dose),
            "smoker": smoker,
            "pressure": 120 + 8 * risk + draw.normal(0, 9, rows),
            "ill": np.where(draw.random(rows) < 1 / (1 + np.exp(-risk)), "yes", "no"),
            "years": years,
            "visits": draw.poisson(years * np.exp(risk / 2)),
            "days": np.ceil(draw.exponential(60 / np.exp(risk))),
            "died": (draw.random(rows) < 0.7) * 1,
        }
    )


def dealt(table, sites=3):
    return {f"site{n}": table.iloc[n::sites] for n in range(sites)}


def by(table, column):
    return {str(name): rows for name, rows in table.groupby(column, dropna=False)}


def result(job, clients, **settings):
    clients = dealt(clients) if isinstance(clients, pd.DataFrame) else clients
    return Study(job, clients, **settings).run()


def codes(found):
    return [warning.code for warning in found.warnings]


def hospitals(data_dir):
    files = sorted((data_dir / "heart-disease").glob("processed.*.data"))
    parts = {f.name.split(".")[1]: pd.read_csv(f, names=HEART, na_values="?") for f in files}
    table = pd.concat(parts, names=["hospital"]).reset_index(0).reset_index(drop=True)
    return table.assign(ill=(table.num > 0) * 1)
