"""Runs to watch, and a server to watch them through."""

import math
import time
from contextlib import contextmanager

import httpx
from msgspec import structs
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fedcore import ClientData, Context, TestResult, TrainResult, events, federate, open_run
from fedcore.checkpointing import KeepEvery
from fedcore.stores import folder
from fedcore.stores.database import Database
from fedcore.stores.log import EventLog
from fedcore_adapters.dashboard import Dashboard
from fedcore_adapters.http import Coordinator, Limits, serve
from tests import small

TOKEN = "only-for-watching"
MARKUP = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"


@federate.trainer.pytorch
def troubled(model: nn.Module, data: DataLoader, context: Context) -> TrainResult:
    loss = small.sgd(model, data, 0.1)
    if context.client == "<script>" and context.round == 2:
        raise ValueError(MARKUP)
    if context.client == "spoiled":
        next(model.parameters()).data.fill_(math.nan)
    return TrainResult(loss=loss, metrics={MARKUP: 1.0})


def troubled_run(path, **settings):
    clients = dict(zip(["<script>", "spoiled", "a", "b"], small.clients().values(), strict=True))
    return small.federation(troubled, clients=clients, run_dir=path, **settings).run()


WARDS = [f"the-university-hospital-of-the-northern-region-ward-{n}" for n in range(4)]


def ward_run(path):
    """60 rounds. Ward 0 fails in each, ward 1 in round 2, and ward 2 in every tenth test."""

    @federate.trainer.pytorch
    def trainer(
        model: nn.Module, data: DataLoader, context: Context, lr: float = 0.3
    ) -> TrainResult:
        if context.client == WARDS[0]:
            raise ConnectionError(f"No answer in round {context.round}\nSee the log.")
        if context.client == WARDS[1] and context.round == 2:
            model.load_state_dict({})
        return TrainResult(loss=small.sgd(model, data, lr))

    @federate.tester.pytorch
    def tester(model: nn.Module, data: Dataset, context: Context) -> TestResult:
        if context.client == WARDS[2] and context.round % 10 == 0:
            raise KeyError("label")
        peak = 1 - abs(context.round - 5) / 100
        return TestResult(metrics={"accuracy": peak - WARDS.index(context.client) / 10})

    clients = {name: ClientData(train=small.rows(4), test=small.rows(3)) for name in WARDS}
    settings = {"rounds": 60, "test_data": None, "checkpointing": KeepEvery(5)}
    small.federation(trainer, tester, clients=clients, run_dir=path, **settings).run()


@contextmanager
def forged(path, **settings):
    """Write a real run's log on from its first round, with the times and values a test needs."""
    small.federation(rounds=1, run_dir=path, **settings).run()
    with open_run(path) as store:
        started = store.last(events.RunStarted)
    database = Database(path / folder.LOG, writable=True)
    log = EventLog(database, lambda batch: None)
    try:
        log.commit(structs.replace(started, rounds=10_000, round=1, time=0.0))
        yield log
    finally:
        log.close()
        database.close()


def played(round, seconds, **test):
    """A round's events, in which each client took these seconds."""
    began, longest = 1e9 + 100 * round, max(seconds.values())
    at_end = {"round": round, "time": began + longest}
    return [
        events.RoundStarted(len(seconds), round=round, time=began),
        *(events.UpdateAccepted(c, 1000, 1, began, s, **at_end) for c, s in seconds.items()),
        events.RoundCompleted({"test": test}, len(seconds), None, longest * round, **at_end),
    ]


@contextmanager
def watching(run, **limits):
    """A client of the run's dashboard, which a coordinator serves."""
    coordinator = Coordinator(
        {"site": "a-site-token"}, watch_token=TOKEN, watcher=Dashboard(run), limits=Limits(**limits)
    )
    with serve(coordinator) as url, client_of(f"{url}/watch/", TOKEN) as client:
        client.coordinator = coordinator
        yield client


@contextmanager
def visiting(browser, run, view=""):
    """The page is open, and has drawn its first whole answer. It must log no error."""
    with watching(run) as client:
        browser.open(f"{client.base_url.copy_with(username='watch', password=TOKEN)}{view}")
        browser.until(lambda: browser.texts("#state") not in ([], ["connecting"], ["loading"]))
        yield client
        assert browser.console() == []


def tiles(browser):
    """Each tile's figure and remark, by its label."""
    texts = browser.texts("#tiles .card > *")
    return {texts[n]: (texts[n + 1], texts[n + 2]) for n in range(0, len(texts), 3)}


def client_of(url, token, **options):
    return httpx.Client(base_url=url, auth=("", token), timeout=120, trust_env=False, **options)


def summary(client, **query):
    while (answer := client.get("summary", params=query).json())["state"] == "loading":
        time.sleep(0.01)
    return answer


def line(answer, title, label="test"):
    (chart,) = (chart for chart in answer["charts"] if chart["title"] == title)
    return dict(chart["lines"][label])
