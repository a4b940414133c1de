"""`fedcore join`: be one site of a served run, or of one run after another."""

import argparse
import asyncio
import math
import os
from pathlib import Path
from typing import Any

import anyio

from fedcore.cli.plugins import (
    add_experiment_flags,
    experiment_of,
    given_settings,
    is_reference,
    json_line,
    on_stop,
    parser_for,
    printable,
    save_model,
)
from fedcore.errors import InvalidInput, RunFailed
from fedcore.harness.sites import ExperimentOffer, SiteRun
from fedcore.weights import weights_sha256
from fedcore_adapters.http.commands.console import Notes, logging_to_console, say
from fedcore_adapters.http.commands.site_setup import ExperimentSetup, check_ledger, from_function
from fedcore_adapters.http.site.client import Participation
from fedcore_adapters.http.site.joining import join
from fedcore_adapters.http.site.policy import SitePolicy

_TOKEN_VARIABLE = "FEDCORE_TOKEN"
_PATIENCE = 600.0
_SHORT_PATIENCE = 30.0
"""For the first run to be offered, where someone is likely to sit and wait for the answer."""

_ABOUT = """
Take part in a served run or study as one site. The data, the task and the policy are the site's
own, and the coordinator sets the rest. The site only connects outwards.

  fedcore join https://fl.example.org:8443 --bundle north.pem \\
      --data patients.csv --policy site.toml --state-dir state
"""
_DETAILS = """
The coordinator's lr, epochs, steps, batch_size, momentum, weight_decay and max_grad_norm replace
the site's own. The site prints each change, and its policy can bound them. The rest of [task],
[data], --workers and --device are the site's, and --seed draws its test rows. The site builds the
run's model if that is built in and has at most 100 million weights; --model accepts no other. With
--privacy, the site itself applies ExampleDP, or a LocalDP that the run lacks, and needs
--state-dir. It requires any other mechanism of the run. Settings that have no effect here are
named when the command starts.

The [data] table of the site's experiment file says how its columns become the run's. None of it
leaves the site. The rules of [data.columns] apply in the order from, recode, multiply, add.

  label = "num"                   the site's name for the label
  classes = { ill = [1, 2] }      its values of each class (not in a study)
  ignore = ["hiv"]                columns that no run may read
  [data.columns]
  age = "Alter"                   the site's name, or its number from 1
  mass = { from = "g", multiply = 0.001, add = 0 }
  sex = { recode = { F = "female", U = "" } }      "" is a missing value
  pressure = { absent = true }    not recorded here

A column that the run needs and the site lacks is an error. An ignored or withheld column is
missing in every row, under whatever name the run asks for it; if it is the label, the run is
declined. A withheld name that the table lacks gets a warning, or an error if it looks like a typo.
In a table without a header, withhold a column by its number or pass --schema, since otherwise the
coordinator chooses the names.

Before it joins, the site is shown counts of unknown categories, empty columns, values out of range
and values over 5 deviations from the pooled mean. The counts stay here. With --strict it then
declines the run.

If neither end has a schema and there is no --preprocessing, the run is a rehearsal: the site loads
all of the experiment's data and keeps the share that bears its name. On the same kind of hardware
that gives the weights of `fedcore run --set task.fast=false`.

In place of an experiment file, module:function names a function that returns the arguments of
`join` as a dict: task, model, data and any more. --policy still applies. Such a site encodes its
own rows, so nothing checks its preprocessing, and it cannot join a run that pools scales.

The exit status is 2 if the site declines. If no coordinator answers a dry run, it shows what the
site's own --schema or --preprocessing tell, and the status is 1.
"""


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_intermixed_args(argv)
    if arguments.save is not None and (
        arguments.save.is_dir() or not arguments.save.parent.is_dir()
    ):
        raise InvalidInput(f"--save {arguments.save} must name a file in a folder that exists.")
    unused = [f"--{name}" for name in ("save", "standing") if getattr(arguments, name)]
    if arguments.dry_run and unused:
        say(f"No effect in a dry run: {', '.join(unused)}.")
    settings, policy, setup, notes = _connection(arguments), _policy(arguments), None, Notes()

    def report_and_stay(part: Participation) -> bool:
        _report(arguments, setup, part)
        return True

    with logging_to_console(), notes.showing_warnings():
        if is_reference(reference := str(arguments.experiment)):
            given = given_settings(parser, arguments)
            settings |= from_function(reference, arguments, given, policy)
        else:
            experiment, given = experiment_of(arguments), given_settings(parser, arguments)
            setup = ExperimentSetup(experiment, arguments, given, policy, notes)
            settings |= {"policy": policy, **setup.join_arguments}
        if arguments.dry_run:
            settings["dry_run"] = True
        elif arguments.standing:
            settings["standing"] = report_and_stay
        part = anyio.run(_take_part, arguments, settings, setup)
    _report(arguments, setup, part)
    return 0


def _connection(arguments: argparse.Namespace) -> dict[str, Any]:
    token = os.environ.pop(_TOKEN_VARIABLE, None)  # The trainer's process has no need of it.
    if arguments.bundle is None and token is None:
        raise InvalidInput(f"Pass the site's --bundle, or put its token in {_TOKEN_VARIABLE}.")
    if (patience := arguments.patience) is None:
        patience = math.inf if arguments.standing and not arguments.dry_run else _PATIENCE
    return {
        **({"token": token} if arguments.bundle is None else {"bundle": arguments.bundle}),
        **{key: getattr(arguments, key) for key in ("ca", "state_dir", "proxy", "insecure")},
        "patience": None if patience == math.inf else patience,
    }


def _policy(arguments: argparse.Namespace) -> SitePolicy:
    if arguments.policy is None:
        return SitePolicy(share_errors=True)
    policy = SitePolicy.from_toml(arguments.policy.expanduser())
    check_ledger(policy, arguments.state_dir, dry_run=arguments.dry_run)
    if arguments.state_dir is None and not arguments.dry_run:
        say("Warning: without --state-dir there is no audit log, and turns are counted afresh.")
    return policy


async def _take_part(
    arguments: argparse.Namespace, settings: dict[str, Any], setup: ExperimentSetup | None
) -> Participation:
    """A signal cancels the site, so that it takes its leave and no round waits for it."""
    loop = asyncio.get_running_loop()
    ending: BaseException = KeyboardInterrupt()

    def give_up(setup: ExperimentSetup, seconds: float) -> None:
        nonlocal ending
        if not setup.offered:
            ending = _unoffered(arguments, setup, seconds)
            scope.cancel()

    def stop(number: int) -> None:
        loop.call_soon_threadsafe(scope.cancel)

    if setup is not None and (arguments.dry_run or (setup.own_error and not arguments.standing)):
        seconds = _SHORT_PATIENCE if arguments.patience is None else arguments.patience
        loop.call_later(seconds, give_up, setup, seconds)
    with anyio.CancelScope() as scope, on_stop(stop):
        part = await join(arguments.url, **settings)
        while _pooled_scales(part) and not arguments.dry_run:
            part = await join(arguments.url, **settings)
        return part
    raise ending


def _unoffered(arguments: argparse.Namespace, setup: ExperimentSetup, seconds: float) -> Exception:
    silence = f"No run was offered at {arguments.url} within --patience {seconds:g}"
    if setup.own_error is not None:
        return InvalidInput(f"{silence}, and by the site's own files alone: {setup.own_error}")
    if setup.run is not None:
        say(f"  reads: {setup.run.rows}", f"  runs: {_training(setup)}")
    return RunFailed(f"{silence}, so only the site's own files were checked.")


def _training(setup: ExperimentSetup) -> str:
    assert setup.run is not None
    return setup.run.training + (f", under {setup.privacy}" if setup.privacy else "")


def _pooled_scales(part: Participation) -> bool:
    """Training is then the next run."""
    offer = ExperimentOffer.within(part.description)
    return offer is not None and offer.asks_for_scales


def _report(
    arguments: argparse.Namespace, setup: ExperimentSetup | None, part: Participation
) -> None:
    if part.reason == "dry run":
        _report_dry_run(arguments, setup, part)
        return
    if part.reason != "declined" and _pooled_scales(part):
        return
    studied = "study" in part.description  # Its result stays with the coordinator.
    digest, saved = None if studied or part.stored is None else weights_sha256(part.stored), None
    if arguments.save is not None and digest is not None:
        saved = arguments.save
        if arguments.standing:  # No run's model replaces another's.
            saved = saved.with_stem(f"{saved.stem}-{digest[:8]}")
        _save(saved, part, digest, setup.run if setup else None)
    if arguments.json:
        summary = {key: getattr(part, key) for key in ("client", "rounds", "reason", "problem")}
        summary |= {"weights_sha256": digest, "saved": saved and str(saved)}
        print(json_line(summary), flush=True)
    elif part.reason != "declined":  # The log has said why.
        late = digest is None and part.reason != "failed" and not studied
        what = "study ended after question" if studied else "run ended after round"
        words = [f"The {what} {part.rounds} ({part.reason}).", part.problem]
        words += ["This site came too late for the final weights."] * late
        words += [f"The model is in {saved}"] * bool(saved)
        print(printable(" ".join(filter(None, words))), flush=True)


def _report_dry_run(
    arguments: argparse.Namespace, setup: ExperimentSetup | None, part: Participation
) -> None:
    summary = dict(part.summary)
    if _pooled_scales(part) and setup is not None and setup.run is not None:
        summary["reads"] = str(setup.run.rows)
        summary["then"] = f"{_training(setup)}. That run is checked when it is offered"
    if arguments.json:
        print(json_line({"client": part.client, "reason": part.reason, **summary}))
        return
    lines = [f"The run fits {part.client!r}. This is a dry run, so the site has not joined it."]
    lines += [f"  {topic}: {text}" for topic, text in summary.items()]
    print(*map(printable, lines), sep="\n")


def _save(path: Path, part: Participation, digest: str, run: SiteRun | None) -> None:
    assert part.weights is not None
    save_model(
        path,
        part.weights,
        round=part.rounds,
        digest=digest,
        model=None if run is None else run.model_spec,
        preprocessing=None if run is None else run.rows.data.preprocessing.to_json(),
    )
    if run is not None and (lacking := run.model.state_dict().keys() - part.weights.keys()):
        say(
            f"Warning: {path} lacks {len(lacking)} frozen or local tensors, such as "
            f"{min(lacking)}, which the run does not hold. `fedcore predict` cannot use it."
        )


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("join", _ABOUT, _DETAILS)
    parser.add_argument("url", metavar="URL", help="the coordinator's address")
    parser.add_argument(
        "experiment", nargs="?", type=Path, metavar="EXPERIMENT.toml", help="the site's settings"
    )
    add = parser.add_argument_group("joining").add_argument
    add(
        "--bundle",
        type=Path,
        metavar="FILE",
        help="the site's file from `fedcore credentials`; without one, put the site's token in "
        "the variable FEDCORE_TOKEN",
    )
    add("--ca", type=Path, metavar="PEM", help="the authority to trust, if not the bundle's")
    add(
        "--policy",
        type=Path,
        metavar="FILE",
        help="a TOML file of what the site allows, with the keys of SitePolicy (default: "
        "everything may leave)",
    )
    add(
        "--state-dir",
        type=Path,
        metavar="DIR",
        help="keeps the audit log, the privacy ledger and the client's state; use the same one "
        "for all runs",
    )
    add(
        "--dry-run",
        action="store_true",
        help="show what the open run would read, run and send here, or the rule that it breaks, "
        "without joining it",
    )
    add(
        "--standing",
        action="store_true",
        help="serve one run after another until stopped, also after declining one, and read the "
        "data anew for each",
    )
    add(
        "--schema",
        type=Path,
        metavar="FILE",
        help="accept no other schema, and show a study only its columns (default: the run's)",
    )
    add(
        "--preprocessing",
        type=Path,
        metavar="FILE",
        help="the file from `serve --write-preprocessing`; accept no other",
    )
    add(
        "--client",
        metavar="NAME",
        help="in a rehearsal, the share to train on (default: the site's name)",
    )
    add(
        "--patience",
        type=float,
        metavar="SECONDS",
        help="how long to go without an answer (default: 600; inf if standing; 30 for the first "
        "offer in a dry run, or if the site's own files do not fit)",
    )
    add("--proxy", metavar="URL", help="a forward proxy (default: HTTPS_PROXY)")
    add("--insecure", action="store_true", help="allow plain HTTP beyond loopback")
    add(
        "--save",
        type=Path,
        metavar="FILE",
        help="write the final model with the site's column rules, so that `fedcore predict` "
        "reads the site's tables and answers in the run's classes and units; a standing "
        "site adds a digest to each name",
    )
    add(
        "--evaluate",
        type=Path,
        metavar="MODEL",
        help="a file from `fedcore export` that a study may test here",
    )
    add(
        "--json",
        action="store_true",
        help="print a line of JSON for each run, with client, rounds, reason, problem, "
        "weights_sha256 and saved",
    )
    add_experiment_flags(parser)
    return parser
