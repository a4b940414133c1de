import pytest

from fedcore import ClientData, LazyClients
from fedcore.errors import RunFailed
from fedcore.executors import BroadcastCache, Supervisor, WorkerSlot
from fedcore.ports.executor import WorkerConfig
from fedcore.ports.jobs import Assignment, Broadcast, Finished, Job

SHARED = Broadcast(round=1, weights={"w": None})


class Simulated(Supervisor):
    """Workers that each do a row a second, on a clock of their own."""

    def __init__(self, clients, workers, timeout=None):
        setup = WorkerConfig(
            terms=None, task=None, model=None, clients=clients, client_timeout=timeout
        )
        self.encoded, self.now, self.ends, self.at = [], 0, {}, (-1, -1, 0)
        slots = [WorkerSlot(number, 1, True, True) for number in range(workers)]
        super().__init__(setup, slots, BroadcastCache(self.encoded.append), BroadcastCache(id))

    def send(self, worker, pending):
        if worker.lacks("weights", pending.weights):
            assert pending.weights.value is None
        busy = [self.ends[job][0] for job in worker.jobs if job != pending.job.id]
        self.ends[pending.job.id] = max([self.now, *busy]) + pending.rows, worker.number

    def receive(self, timeout):
        if timeout:
            job = min(self.ends, key=self.ends.get)
            self.now, number = self.ends.pop(job)
            self.job_done(self.workers[number], job, None)

    def status(self, worker):
        return self.at

    def stop_worker(self, worker):
        self.at = -1, -1, 0
        self.worker_lost(worker, "killed")

    def start_worker(self, worker):
        self.worker_ready(worker)

    def result(self, pending):
        return [each.excuse for each in pending.job.assignments]

    def wake(self):
        pass

    def give(self, id, *clients):
        assignments = tuple(map(Assignment, clients))
        self.submit(Job(id=id, kind="train", broadcast=SHARED, assignments=assignments))


def sized(sizes):
    return {name: ClientData(train=range(size)) for name, size in enumerate(sizes)}


def makespan(sizes, workers):
    session = Simulated(sized(sizes), workers)
    for client in range(len(sizes)):
        session.give(client, client)
    assert sorted(session.poll(1)[0].job for _ in sizes) == list(range(len(sizes)))
    assert session.encoded == [SHARED.weights]
    return session.now


def test_one_large_client_gets_a_worker_to_itself():
    assert makespan([10] * 10 + [100], workers=2) == 100


@pytest.mark.parametrize("workers", [2, 3, 8])
def test_workers_finish_close_together_on_skewed_sizes(workers):
    sizes = [1000 // (1 + n * 7 % 40) + 20 for n in range(40)]
    assert makespan(sizes, workers) <= 1.05 * max(sum(sizes) / workers, max(sizes))


def test_sizes_load_no_data():
    session = Simulated(LazyClients(2, lambda client: pytest.fail("loaded")), 1)
    session.give(0, 0, 1)
    assert (session.poll(1), session.now) == ([Finished(0)], 2)


def after_deaths(session, *deaths):
    session.give(7, 0, 1, 2)
    for position, blameless in deaths:
        session.poll(0)
        session.at = 7, position, 0
        session.worker_lost(session.workers[0], "died", blameless=blameless)
    assert session.poll(1) == [Finished(7)]
    return session.take(7)


@pytest.mark.parametrize(
    ("deaths_to_blame", "deaths", "excuses"),
    [
        (1, [(1, False)], [None, "died", None]),
        (1, [(1, True)] * 4, [None] * 3),
        (2, [(1, False)], [None] * 3),
        (2, [(1, False), (1, False), (2, False)], [None, "died", "died"]),
    ],
)
def test_who_is_blamed_for_a_death(deaths_to_blame, deaths, excuses):
    session = Simulated(sized([1, 1, 1]), 1)
    session.deaths_to_blame = deaths_to_blame
    assert after_deaths(session, *deaths) == excuses


def test_deaths_that_no_client_explains_end_the_run():
    with pytest.raises(RunFailed, match="keep dying"):
        after_deaths(Simulated(sized([1, 1, 1]), 1), *[(1, True)] * 5)


def test_a_client_that_overruns_is_blamed_at_once():
    session = Simulated(sized([1, 1]), 1, timeout=3)
    session.deaths_to_blame, session.at = 2, (7, 0, 3.5)
    session.give(7, 0, 1)
    assert (session.poll(0), session.poll(1)) == ([], [Finished(7)])
    late, other = session.take(7)
    assert ("client_timeout=3" in late, other) == (True, None)


def test_an_encoding_is_released_when_no_job_holds_it_and_a_newer_one_exists():
    released = []
    cache = BroadcastCache(len, released.append)
    held = cache.get(first := [1])
    assert (held.value, cache.get([1, 2]).value, cache.get(first) is held) == (1, 2, True)
    del held
    assert released == [2]
    cache.clear()
    assert released == [2, 1]


@pytest.mark.parametrize(("seconds", "queued"), [(0, 2), (0.0015, 6), (0.004, 2), (1, 2)])
def test_only_short_jobs_are_queued_many_at_a_time_and_never_the_last(seconds, queued):
    session = Simulated(sized([1] * 40), 2)
    session.give(0, 0, 1)
    session.poll(0)
    session.job_done(session.workers[0], 0, None, seconds)
    for job in range(1, 20):
        session.give(job, 2 * job, 2 * job + 1)
    session.poll(0)
    assert [len(worker.jobs) for worker in session.workers] == [queued, queued]
    for worker in session.workers:
        for job in list(worker.jobs):
            session.job_done(worker, job, None, 1e-9)
    session.poll(0)
    assert sum(len(worker.jobs) for worker in session.workers) == 19 - 2 * queued - 2
