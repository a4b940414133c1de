import json
import os
import pty
import re
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from fedcore import events, open_run
from fedcore.cli import main
from fedcore.cli.display import display
from tests.adapters.cluster.sandbox import sandboxed
from tests.cli.conftest import QUICK


def test_trains_on_the_embedded_digits_and_says_where_the_best_checkpoint_is(fedcore):
    done = fedcore("run", "--workers", 0, "--rounds", 8)
    assert (done.status, done.err) == (0, "")
    assert "\x1b" not in done.out
    assert sum(line.startswith("round ") for line in done.out.splitlines()) == 8
    assert Path(done.out.split("Best checkpoint: ")[1].split()[0]).is_file()
    (folder,) = Path("runs").iterdir()
    with open_run(folder) as store:
        assert store.find_metric("accuracy", 8) > 0.6


def test_json_is_one_object_and_depends_on_the_seed_alone(run):
    first, again, other = (run("--rounds", 2, "--json", "--seed", s).json for s in (1, 1, 2))
    assert (first["rounds"], first["clients"], first["examples"]) == (2, 4, 1797)
    assert first["metrics"].keys() == {"loss", "accuracy"}
    assert first["weights_sha256"] == again["weights_sha256"] != other["weights_sha256"]
    assert first["run_dir"] != again["run_dir"]


def test_the_final_model_is_tested_when_testing_is_sparse(run):
    sparse = run("--rounds", 3, "--set", "test_every=2", "--json").json
    assert sparse["metrics"] == run("--rounds", 3, "--json").json["metrics"]


def test_a_run_folder_remembers_its_settings_and_is_extended(fedcore, run):
    whole = run("--rounds", 4, "--lr", 0.3, "--json").json
    run("--rounds", 2, "--lr", 0.3, "--run-dir", "kept")
    extended = fedcore("run", "--run-dir", "kept", "--rounds", 4, "--json")
    assert extended.json["weights_sha256"] == whole["weights_sha256"]
    assert "Resuming after round 2" in extended.err
    assert "round 1/" not in extended.err
    assert fedcore("run", "--run-dir", "kept", "--json").json["rounds"] == 4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (["--lr", "0.2"], "task.lr = the default, not 0.2"),
        (["--clients", "5"], "other data or clients"),
        (["--seed", "3"], "seed"),
        (["--strategy", "Median"], "Median"),
    ],
)
def test_resuming_with_other_settings_is_refused(run, change, named):
    run("--rounds", 1, "--run-dir", "kept")
    refused = run("--rounds", 2, "--run-dir", "kept", *change)
    assert refused.status == 2
    assert named in refused.err


def test_a_run_folder_never_runs_the_code_that_it_names(fedcore, run):
    run("--rounds", 1, "--run-dir", "kept", "--model", "fedcore.training:linear")
    refused = fedcore("run", "--run-dir", "kept", "--rounds", 2)
    assert refused.status == 2
    assert run("--rounds", 2, "--run-dir", "kept", "--model", "fedcore.training:linear").status == 0


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["--rounds", "0"], "at least 1"),
        (["--rounds", "many"], "--rounds"),
        (["--cohort", "5"], "from 1 to the number of clients, 4"),
        (["--clients", "5000"], "more clients"),
        (["--model", "mpl"], "mlp"),
        (["--lr", "nan"], "lr must be a finite number"),
        (["--data", "nowhere"], "nowhere"),
        (["--label", "y"], "a label but no data"),
        (["--set", "rounds"], "KEY=VALUE"),
        (["absent.toml"], "absent.toml"),
        (["."], "--run-dir"),
        (["--round", "3"], "There is no option --round. Did you mean '--rounds'?"),
        (["--sed=3"], "There is no option --sed. Did you mean '--seed'?"),
        (["one.toml", "two.toml"], "unrecognized arguments: two.toml"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(run, argv, named):
    refused = run("--json", *argv)
    assert (refused.status, refused.out) == (2, "")
    assert named in refused.err
    assert not list(Path().glob("runs/*"))


def test_a_folder_of_other_things_is_left_alone(run, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    assert run("--run-dir", tmp_path).status == 2
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_broken_trainer_exits_1_with_its_traceback(run):
    Path("broken_loss.py").write_text("def loss(outputs, targets):\n    return 1 / 0\n")
    failed = run("--set", "task.loss=broken_loss:loss")
    assert failed.status == 1
    assert "broken_loss.py" in failed.err
    assert "ZeroDivisionError" in failed.err


def test_signals_stop_a_real_process_resumably(run, tmp_path):
    statuses = []
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        workers = ["--workers", "1"] if stop == signal.SIGTERM else []
        argv = [*QUICK, *workers, "--rounds", "100000", "--run-dir", "kept"]
        with subprocess.Popen(
            [sys.executable, "-m", "fedcore", "run", *argv],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process:
            next(line for line in process.stdout if line.startswith("round "))
            os.killpg(process.pid, stop)  # As a terminal and a scheduler do: to the workers too.
            _, err = process.communicate()
        statuses.append(process.returncode)
        assert "--run-dir kept" in err
        assert "Traceback" not in err
    assert statuses == [130] * 3
    with open_run("kept") as store:
        assert [end.reason for end in store.events(events.RunFinished)] == ["stopped"] * 3
        assert not store.events(events.ClientFailed)
        rounds = store.last(events.RoundCompleted).round + 1
    resumed = run("--rounds", rounds, "--run-dir", "kept", "--json").json
    assert resumed["weights_sha256"] == run("--rounds", rounds, "--json").json["weights_sha256"]


def test_a_terminal_gets_a_bar_and_live_metrics(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w", encoding="utf-8") as file:
        with display(file) as show:
            show(events.ClientFailed("[red]\x1b[2J", "Boom\nin detail", seq=1, round=1))
            for number, accuracy in enumerate([0.25, float("nan"), 0.75], 1):
                show(events.RoundCompleted({"test": {"accuracy": accuracy}}, seq=2, round=number))
        file.write("the end\n")
        file.flush()
        shown = b""
        while b"the end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    for part in ("━", "test accuracy", "0.7500", "▁█", r"client [red]\x1b[2J failed: Boom"):
        assert part in shown.decode()


def test_the_profile_has_every_round_and_turn_without_overlap(run):
    trace = json.loads(Path(run("--rounds", 3, "--profile", "--json").json["trace"]).read_text())
    names = {
        (record["pid"], record["tid"]): record["args"]["name"]
        for record in trace["traceEvents"]
        if record["name"] == "thread_name"
    }
    tracks = {name: [] for name in names.values()}
    for record in trace["traceEvents"]:
        if record["ph"] == "X":
            tracks[names[record["pid"], record["tid"]]].append(record)
    assert [span["name"] for span in tracks["rounds"]] == ["round 1", "round 2", "round 3"]
    assert len(tracks["worker 0"]) == 3 * 4
    for spans in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
    for inner in tracks["worker 0"] + tracks["phases"]:
        outer = tracks["rounds"][inner["args"]["round"] - 1]
        assert inner["ts"] + inner["dur"] <= outer["ts"] + outer["dur"] + 1000


def test_spelling_out_a_default_is_no_change(run):
    run("--rounds", 1, "--run-dir", "kept")
    assert run("--rounds", 2, "--run-dir", "kept", "--lr", 0.1, "--seed", 0).status == 0


def test_what_a_worker_prints_stays_out_of_the_json(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("chatty.py").write_text(
        "def loss(x, y):\n    print('hi', flush=True)\n    return x.mean()"
    )
    argv = ["run", *QUICK, "--rounds", "1", "--workers", "1", "--set", "task.loss=chatty:loss"]
    assert main([*argv, "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["rounds"] == 1
    assert "hi\n" in err


def test_a_privacy_key_is_not_written_down(run):
    secret = "correct horse battery staple, twice over"
    privacy = (
        f'privacy={{name="CentralDP", noise_multiplier=1, delta=1e-5, clip=1, key="{secret}"}}'
    )
    result = run("--rounds", 1, "--set", privacy, "--run-dir", "kept", "--json").json
    assert result["privacy"]["epsilon"] > 0
    files = [path for path in Path("kept").rglob("*") if path.is_file()]
    assert not any(secret.encode() in path.read_bytes() for path in files)


def test_two_ranks_share_one_run_and_rank_0_alone_speaks(run):
    with sandboxed() as box:
        launch = ["torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", "-m", "--"]
        settings = ["--rounds", 2, "--set", "storage=bucket", "--json"]
        output = box.run(*launch, "fedcore", "run", *QUICK, *settings)
        (folder,) = (box.home / "runs").iterdir()
        with open_run(folder) as store:
            assert store.last(events.RunStarted).context["ranks"] == 2
    (result,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert result["weights_sha256"] == run("--rounds", 2, "--json").json["weights_sha256"]


def test_a_run_that_never_changes_the_model_fails(run):
    diverged = run("--rounds", 1, "--model", "mlp", "--lr", 1e30, "--cohort", 1)
    assert diverged.status == 1
    assert "was rejected" in diverged.out
    assert "lower --lr" in diverged.err


@pytest.mark.parametrize(
    ("change", "named"),
    [(["--lr", "0.2"], "task.lr"), (["--partition", "shards"], "other data or clients")],
)
def test_a_run_restored_from_storage_refuses_other_settings(run, tmp_path, change, named):
    storage = ["--set", f"storage={tmp_path / 'bucket'}"]
    run("--rounds", 1, "--run-dir", "old", *storage)
    refused = run("--rounds", 2, "--run-dir", "new", *storage, *change)
    assert refused.status == 2
    assert named in refused.err
    resumed = run("--rounds", 2, "--run-dir", "newer", *storage, "--json")
    assert "Resuming after round 1" in resumed.err
    assert resumed.json["weights_sha256"] == run("--rounds", 2, "--json").json["weights_sha256"]


def test_a_warning_is_shown_once_by_run_and_by_show_and_ends_a_strict_run(fedcore, run):
    flags = (
        "--rounds",
        4,
        "--set",
        "stopping={name='EarlyStopping', metric='los', direction='lowest'}",
    )
    ended = run(*flags, "--run-dir", "lax", "--json")
    (warning,) = ended.json["warnings"]
    assert warning["code"] == "metric-missing"
    assert ended.err.count(warning["message"]) == 1
    assert warning["message"] in fedcore("show", "lax").out
    strict = run(*flags, "--strict")
    assert (strict.status, warning["message"] in strict.err) == (1, True)


def test_the_help_explains_every_key_of_the_result(fedcore, run):
    listed = re.findall(r"^  (\w+)(?:, (\w+))?  ", fedcore("run", "--help").out, re.MULTILINE)
    assert {key for pair in listed for key in pair if key} == set(run("--rounds", 1, "--json").json)


def test_table_flags_say_how_a_file_is_read(run):
    Path("t.txt").write_text("".join(f"{n % 7},{n % 3}\t{n % 2}\n" for n in range(40)))
    flags = ("--data", "t.txt", "--label", 2, "--rounds", 1, "--json")
    told = run(*flags, "--separator", r"\t", "--header", "FALSE", "--decimal", ",").json
    assert (told["examples"], "Read as numbers or dates: '1'." in told["notes"]) == (40, True)
    assert run(*flags, "--header", 3).json["examples"] == 37
