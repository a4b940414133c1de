"""A canary audit: a lower bound on epsilon, from the released models alone.

Each canary is a client that pushes one weight of its own, ten times as far as the clip allows.
As many other weights have no canary. Noise and sampling are independent from weight to weight, so
one run of a real federation is thousands of trials of "was this client there?".
"""

import math
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np
import torch
from msgspec import Struct, structs
from numpy.typing import NDArray
from scipy import stats
from torch import nn
from torch.utils.data import Dataset

from fedcore import ClientData, Context, Federation, FLTask, TrainResult, executors, federate
from fedcore.checkpointing import KeepEvery
from fedcore.events import PrivacySpent
from fedcore.ports.plan import Plan
from fedcore.ports.stage import ServerContext, Stage, Total
from fedcore.privacy import CentralDP
from fedcore.privacy.clipping import REACH

EPSILON, DELTA, CLIP = 2.0, 1e-6, 0.4
CONFIDENCE = 0.95

Scores = NDArray[np.float64]


class Cut(Stage, frozen=True, kw_only=True):
    """A deliberate fault: the noise is divided by `by`, and the accountant is not told."""

    by: float

    def adapt(self, plan: Plan) -> Plan:
        noise, clip = plan.protection
        return structs.replace(plan, protection=(noise, self, clip))

    def combine(self, total: Total, server: ServerContext) -> Total:
        return structs.replace(total, extras=total.extras | {REACH: total.extras[REACH] / self.by})


class Finding(Struct, frozen=True):
    claimed: float
    lower_bound: float


@federate.trainer.pytorch
def push(model: nn.Linear, data: Dataset[int], context: Context) -> TrainResult:
    model.weight.detach()[0, int(context.client or 0)] += 10 * CLIP
    return TrainResult(loss=0.0, examples=1)


def audit(
    *, canaries: int, rate: float, rounds: int, cut: float, key: str | None = None
) -> Finding:
    model, cohort = nn.Linear(2 * canaries, 1, bias=False), round(rate * canaries)
    nn.init.zeros_(model.weight)
    result = Federation(
        task=FLTask.from_trainer_and_tester(push),
        model=model,
        clients=dict.fromkeys(range(canaries), ClientData(train=[0])),
        rounds=rounds,
        cohort=cohort,
        privacy=[CentralDP(epsilon=EPSILON, delta=DELTA, clip=CLIP, key=key), Cut(by=cut)],
        checkpointing=KeepEvery(1),
        executor=executors.InProcess(),
    ).run()
    models = [result.store.load(r)["weight"] for r in range(1, rounds + 1)]
    sums = torch.cat([model.weight.detach(), *models]).diff(dim=0).double().numpy() * cohort / CLIP
    present, absent = np.split(_likelihood_ratios(sums, rate, sums[:, canaries:].std()), 2)
    return Finding(result.store.events(PrivacySpent)[-1].epsilon, lower_bound(present, absent))


def _likelihood_ratios(sums: Scores, rate: float, deviation: float) -> Scores:
    """The best score there is: each round's sum is noise, plus 1 if the canary was sampled."""
    sampled = math.log(rate) + (sums - 0.5) / deviation**2
    scores: Scores = np.logaddexp(math.log1p(-rate) if rate < 1 else -math.inf, sampled).sum(0)
    return scores


def lower_bound(present: Scores, absent: Scores) -> float:
    """Half of the trials choose a threshold, and the other half judge it."""

    def bounds(half: slice, thresholds: Scores) -> Scores:
        hits, alarms = ((s[half, None] > thresholds).sum(0) for s in (present, absent))
        trials, risk = len(present[half]), (1 - CONFIDENCE) / 2
        # Clopper and Pearson's limits, and then the definition: TPR <= exp(epsilon) FPR + delta.
        least_tpr = np.nan_to_num(stats.beta.ppf(risk, hits, trials - hits + 1))
        most_fpr = np.nan_to_num(stats.beta.isf(risk, alarms + 1, trials - alarms), nan=1)
        found: Scores = np.log(np.maximum((least_tpr - DELTA) / most_fpr, 1))
        return found

    choosing, judging = slice(0, None, 2), slice(1, None, 2)
    candidates = np.quantile(absent[choosing], 1 - np.geomspace(0.5, 2 / len(absent), 60))
    best = candidates[[bounds(choosing, candidates).argmax()]]
    return float(bounds(judging, best)[0])


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--canaries", type=int, default=10_000)


def measure(options: Namespace) -> tuple[list[dict[str, Any]], bool]:
    rows, passed = [], True
    print(
        "| Sampling rate | Rounds | Noise | Claimed epsilon | Lower bound |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for rate, rounds in ((1.0, 1), (0.2, 10)):
        for cut in (1, 4):
            found = audit(canaries=options.canaries, rate=rate, rounds=rounds, cut=cut)
            passed &= (found.lower_bound > found.claimed) == (cut > 1)
            rows.append({"rate": rate, "rounds": rounds, "cut": cut} | structs.asdict(found))
            noise = "as calibrated" if cut == 1 else f"divided by {cut}"
            print(
                f"| {rate:g} | {rounds} | {noise} | {found.claimed:.2f} | {found.lower_bound:.2f} |"
            )
    return rows, passed
