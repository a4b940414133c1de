"""Sites that stay for run after run, and runs that go on without some of their sites."""

import queue
import threading

import anyio
import pandas as pd
import pytest
from anyio import to_thread

from fedcore import events, executors
from fedcore.analytics import Describe, Study
from fedcore.errors import PolicyRefused, RunFailed
from fedcore.privacy import SecureAggregation
from fedcore_adapters.http import SitePolicy, serve
from fedcore_adapters.http.site.state_store import SiteStateStore
from tests.adapters.http.rig import NAMES, TOKENS, net, simulate, until

pytestmark = pytest.mark.filterwarnings("ignore::fedcore.FedcoreWarning")


def test_a_standing_site_serves_each_run_that_fits_and_outlasts_the_others(rig):
    parts = queue.SimpleQueue()

    def setup(offer):
        if "width" not in offer.description:
            raise PolicyRefused("model", "the run does not say how wide it is.")
        return {"model": net(offer.description["width"])}

    url = rig.serve(coordinator := rig.coordinator(patience=600))
    policy = SitePolicy(config={"lr": (None, 0.1)})
    site = rig.join(url, "east", setup=setup, policy=policy, standing=lambda p: not parts.put(p))
    rig.join(
        url,
        "north",
        setup=lambda offer: {"model": net(offer.description.get("width", 13))},
        standing=True,
    )
    runs = [
        ({"width": 5}, NAMES[:2], 0.1, "completed"),
        ({"width": 5}, NAMES[:2], 0.2, "declined"),
        ({}, NAMES[:2], 0.1, "declined"),
        ({"width": 6}, ["north"], 0.1, None),
        ({"width": 6}, NAMES[:2], 0.05, "completed"),
    ]
    for coordinator.description, names, lr, reason in runs:
        settings = {"model": net(coordinator.description.get("width", 13)), "config": {"lr": lr}}
        result = rig.start(coordinator, names, rounds=2, **settings).result()
        expected = simulate(names if reason == "completed" else ["north"], rounds=2, **settings)
        assert result.weights_sha256 == expected.weights_sha256
        if reason:
            part = parts.get(timeout=60)
            assert (part.reason, part.description) == (reason, coordinator.description)
    assert parts.empty() and not site.done()


def test_a_standing_site_waits_for_a_coordinator_beyond_its_patience(rig, simulated, caplog):
    with serve(first := rig.coordinator()) as url:
        rig.join_all(url, standing=True, patience=0.3)
        rig.start(first, rounds=1).result()
    until(lambda: caplog.text.count("goes on waiting") >= 3)
    rig.serve(second := rig.coordinator(), port=int(url.rpartition(":")[2]))
    assert rig.start(second).result().weights_sha256 == simulated.weights_sha256


def test_a_site_keeps_a_few_states_of_a_few_runs_however_often_it_restarts(tmp_path):
    def turns(run, key, count):
        (store := SiteStateStore(tmp_path)).begin(run)
        for _ in range(count):
            key = store.put((store.get(key) or b"") + b".")
        return key

    key = None
    for start in range(10):
        key = turns("stopped", key, 2)
        turns("another", None, start)
    assert (SiteStateStore(tmp_path).get(key), len(list(tmp_path.iterdir()))) == (b"." * 20, 3 + 5)
    for run in range(30):
        turns(str(run), None, 6)
    assert len(list(tmp_path.iterdir())) == 8 * 3 + 4


def test_absent_sites_never_end_a_run_that_has_others(rig):
    coordinator = rig.coordinator(patience=0.3)
    rig.join(rig.serve(coordinator), "east")
    result = rig.start(coordinator, list(TOKENS), cohort=1, rounds=12).result()
    absent = {each.client for each in result.store.events(events.ClientFailed)}
    assert (result.reason, len(absent)) == ("completed", 3)
    assert result.store.count(events.UpdateAccepted) > 0


class Stalling:
    """Runs jobs in this process, but does not finish those of one kind."""

    def __init__(self, kind):
        self.kind, self.woken = kind, threading.Event()

    def open(self, setup, cluster):
        self.opened = executors.InProcess().open(setup, cluster)
        return self

    def __enter__(self):
        self.session = self.opened.__enter__()
        return self

    def __exit__(self, *error):
        return self.opened.__exit__(*error)

    def submit(self, job):
        self.stalls = job.kind == self.kind
        if not self.stalls:
            self.session.submit(job)

    def poll(self, timeout):
        return () if self.stalls and not self.woken.wait(0.02) else self.session.poll(timeout)

    def __getattr__(self, name):
        return getattr(self.session, name)


@pytest.mark.parametrize("kind", ["ask", "train", "test"])
def test_the_deadline_ends_each_phase_that_a_site_holds_up(kind, rig):
    coordinator = rig.coordinator(patience=600)
    rig.join_all(url := rig.serve(coordinator), NAMES[:2])
    rig.join(url, "south", executor=Stalling(kind))
    settings = {"rounds": 1, "round_deadline": 2, "privacy": SecureAggregation()}
    result = rig.start(coordinator, **settings).result()
    (late,) = result.store.events(events.ClientFailed, events.UpdateRejected)
    assert (late.client, "deadline" in repr(late)) == ("south", True)
    (done,) = result.store.events(events.RoundCompleted)
    assert (done.accepted, done.skipped) == (3 if kind == "test" else 2, None)


def test_a_table_alone_answers_studies_and_declines_training(rig):
    url, table = rig.serve(coordinator := rig.coordinator()), pd.DataFrame({"age": range(41)})
    rig.join(url, "east", task=None, model=None, data=table, standing=True)
    with pytest.raises(RunFailed, match="only in studies"):
        rig.start(coordinator, ["east"]).result()
    assert Study(Describe(), ["east"], executor=coordinator).run().columns["age"].mean == 20


def test_a_dry_run_of_a_study_shows_the_job_and_what_it_sends(rig):
    url = rig.serve(coordinator := rig.coordinator())
    site = {"task": None, "model": None, "data": pd.DataFrame({"age": range(41)})}

    async def study():
        async with Study(Describe("age"), ["east"], executor=coordinator).start():
            return await to_thread.run_sync(rig.join(url, "east", **site, dry_run=True).result)

    summary = anyio.run(study).summary
    assert summary["runs"] == "the study Describe(columns=('age',))"
    assert summary["sends"].startswith("its count of rows; the names of its columns")
