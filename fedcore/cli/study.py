"""`fedcore study`: describe the sites' tables, or fit a model to them, from sums alone."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from fedcore.cli.display import warnings_left_to_the_display
from fedcore.cli.options import add_table_flags, parser_for, table_options
from fedcore.cli.text import printable
from fedcore.errors import InvalidInput, RunFailed
from fedcore.events import Event, RoundCompleted, RunStarted
from fedcore.harness import read_toml
from fedcore.harness.arguments import located
from fedcore.harness.history import has_started
from fedcore.harness.studies import JOBS, StudySettings
from fedcore.ports.executor import Executor

_ABOUT = """
Run a study on one table for each site, and print the answer that the pooled rows would give. Name
a job and its flags, or else a TOML file, which `fedcore serve` can also run at real sites.

  fedcore study glm --data north.csv south.csv --outcome ill --predictors age
  fedcore study study.toml --out results
"""
_DETAILS = """
With a file, the only flags are those that each job lists under "results". Its keys are:

  privacy = "SecureAggregation"    optional, as are workers and client_timeout
  [study]
  job = "glm"                      or module:Class for a job of your own
  outcome = "ill"                  the job's flags, with _ for -, and min_cell
  predictors = ["age", "rx"]
  reference = { rx = "placebo" }
  [data]                           not used at real sites
  source = ["north.csv", "south.csv"]    or a table of files by site

[data] may also have site_column, names, [data.table] and [data.columns]. Paths begin at the file's
folder.
"""
_COLUMN: dict[str, Any] = {"metavar": "COLUMN"}
_COLUMNS: dict[str, Any] = {**_COLUMN, "nargs": "+", "action": "extend"}
_VALUES: dict[str, Any] = {"metavar": "VALUE", "nargs": "+", "action": "extend"}
_NUMBER, _SWITCH = {"metavar": "N"}, {"action": argparse.BooleanOptionalAction}
_SUMMARIES = {
    "describe": "Table 1: counts, means, quantiles and categories",
    "glm": "linear, logistic or Poisson regression",
    "cox": "Cox regression",
    "km": "Kaplan-Meier curves, and the log-rank test",
    "trees": "gradient-boosted trees, saved for XGBoost",
    "evaluate": "a model's AUC, sensitivity, specificity and calibration",
}
_JOB_FLAGS: dict[str, tuple[dict[str, Any], str]] = {
    # Each field of a job: argparse's settings, and the help.
    "columns": (_COLUMNS, "the columns to describe (default: all)"),
    "by": (_COLUMN, "the column of groups"),
    "by_site": (_SWITCH, "show each site too (default: yes, unless --secure)"),
    "quantiles": (_VALUES, "to show besides the quartiles, such as 0.05 0.95"),
    "outcome": (_COLUMN, "the column to explain"),
    "label": (_COLUMN, "the column to predict"),
    "time": (_COLUMN, "the time of the event, or of the end of follow-up"),
    "event": (_COLUMN, "whether the event happened"),
    "predictors": (_COLUMNS, "the model's inputs"),
    "family": ({"metavar": "NAME"}, "gaussian, binomial or poisson"),
    "exposure": (_COLUMN, "for a Poisson model of rates, a column such as person-years"),
    "categorical": (_COLUMNS, "columns whose numbers are codes"),
    "reference": ({**_VALUES, "metavar": "COLUMN=VALUE"}, "the category to compare with"),
    "positive": (_VALUES, "the values that mean yes (default: the later of two)"),
    "stratified": (
        _SWITCH,
        "give each site its own baseline (the default); a shared one reveals single patients",
    ),
    "times": (_VALUES, "the times at which the sites count; fewer reveal less"),
    "confidence": (_NUMBER, "the level of the intervals"),
    "max_iterations": (_NUMBER, "the most steps of Newton's method"),
    "trees": (_NUMBER, "the number of rounds of boosting"),
    "depth": (_NUMBER, "the depth of each tree"),
    "learning_rate": (_NUMBER, "XGBoost's eta"),
    "bins": (_NUMBER, "XGBoost's max_bin"),
    "l2": (_NUMBER, "XGBoost's lambda"),
    "min_child_weight": (_NUMBER, "as in XGBoost"),
    "min_gain": (_NUMBER, "XGBoost's gamma"),
    "ignore": (_COLUMNS, "columns to leave out"),
    "task": ({"metavar": "NAME"}, "classification or regression (default: by the label)"),
    "model": ({"metavar": "FILE"}, "the model.json of trees, or an export of `fedcore run`"),
    "scores": (_COLUMN, "probabilities that are in the table, in place of --model"),
    "threshold": (_NUMBER, "the probability from which a row is called positive"),
}


class StudyFile(Struct, frozen=True):
    """A study that a TOML file describes, as `fedcore study` and `fedcore serve` run it."""

    settings: StudySettings
    place: str = ""

    @classmethod
    def read(cls, path: Path | None) -> "StudyFile | None":
        """Read the study in a file, or return `None` if the file has no `[study]` table."""
        with located(str(path)):
            if path is None or "study" not in (table := read_toml(path.expanduser())):
                return None
            return cls(StudySettings.of(table, path.expanduser().parent), str(path))

    def conduct(
        self,
        *,
        run_dir: Path | None,
        out: Path | None = None,
        executor: Executor | None = None,
        sites: Sequence[str] | None = None,
        as_json: bool = False,
        as_csv: bool = False,
        plots: bool = True,
    ) -> int:
        """Run the study, print its result, and write that to `out`, or else under `run_dir`."""
        if sites is not None and self.settings.data is not None:
            _say("No effect here, since each site reads its own table: [data].")
        if (out := out or (run_dir and run_dir / "results")) and out.expanduser().is_file():
            raise InvalidInput(f"{out} is a file. The results need a folder.")
        with located(self.place):
            study = self.settings.study(executor, sites, run_dir, [_progress])
        try:
            with warnings_left_to_the_display():
                result = study.run()
        except (KeyboardInterrupt, RunFailed):
            if run_dir is not None and has_started(run_dir):
                _say(f"The answers so far are kept. To go on, repeat with --run-dir {run_dir}")
            raise
        print(result.to_json() if as_json else result.to_csv() if as_csv else result, end="")
        if as_json or as_csv:
            for warning in result.warnings:
                _say(f"Warning: {warning.message}")
        if out is not None:
            names = ", ".join(path.name for path in result.write(out, plots=plots))
            _say(f"In {out}: {names}")
        return 0


def main(argv: list[str]) -> int:
    from_file = bool(argv) and argv[0].lower().endswith(".toml")
    arguments = (_file_parser() if from_file else _parser()).parse_args(argv)
    if not from_file:
        study = StudyFile(StudySettings.of(_as_table(arguments), Path()))
    elif (found := StudyFile.read(arguments.file)) is None:
        raise InvalidInput(f"{arguments.file} has no [study] table. See `fedcore study --help`.")
    else:
        study = found
    return study.conduct(
        run_dir=arguments.run_dir,
        out=arguments.out,
        as_json=arguments.json,
        as_csv=arguments.csv,
        plots=not arguments.no_plots,
    )


def _progress(event: Event) -> None:
    if isinstance(event, RunStarted) and event.round:
        _say(f"Going on from question {event.round:,}.")
    elif isinstance(event, RoundCompleted):
        figures = event.metrics.get("train", {})
        if (trees := figures.get("trees", 0)) and trees % 10 == 0:
            _say(f"Round {trees:,.0f} of boosting: training loss {figures['loss']:.4g}")


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _as_table(arguments: argparse.Namespace) -> dict[str, Any]:
    """The flags, as a study's file would have them."""
    given = {key: value for key, value in vars(arguments).items() if value is not None}
    job = {key: given[key] for key in ("job", "min_cell", *_JOB_FLAGS) if key in given}
    if "reference" in job:
        if bare := [pair for pair in job["reference"] if "=" not in pair]:
            raise InvalidInput(f"--reference takes COLUMN=VALUE, not {bare[0]!r}.")
        job["reference"] = dict(pair.split("=", 1) for pair in job["reference"])
    data = {key: given[key] for key in ("source", "site_column", "names") if key in given}
    whole: dict[str, Any] = {
        "study": job,
        "data": {**data, "table": table_options(arguments)},
        "workers": given.get("workers", 0),
    }
    return whole | ({"privacy": "SecureAggregation"} if arguments.secure else {})


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("study", _ABOUT, _DETAILS)
    jobs = parser.add_subparsers(dest="job", required=True, title="jobs")
    for name, kind in JOBS.items():
        own = jobs.add_parser(name, help=_SUMMARIES[name], allow_abbrev=False)
        own.description = _SUMMARIES[name]
        fields = {field.name: field for field in structs.fields(kind())}
        for key in (key for key in _JOB_FLAGS if key in fields):
            (settings, text), default = _JOB_FLAGS[key], fields[key].default
            text += f" (default: {default})" if type(default) in (str, int, float) else ""
            flag = "--" + key.replace("_", "-")
            own.add_argument(flag, help=text, required=fields[key].required, **settings)
        add = own.add_argument_group("data").add_argument
        paths = {**_VALUES, "metavar": "PATH", "dest": "source", "required": True}
        add("--data", help="a table for each site, or a folder of them", **paths)
        add("--site-column", help="cut one table into sites by this column", **_COLUMN)
        add("--names", help="the columns of tables that have no header", **_COLUMNS)
        add_table_flags(own)
        add = own.add_argument_group("running").add_argument
        add("--min-cell", metavar="N", help="smaller counts are not shown (default: 5)")
        add("--secure", action="store_true", help="add the sums under secure aggregation")
        add("--workers", metavar="N", help="processes for the sites (default: 0, this one)")
        _add_output_flags(own)
    return parser


def _file_parser() -> argparse.ArgumentParser:
    parser = parser_for("study", _ABOUT, _DETAILS)
    parser.add_argument("file", type=Path, metavar="STUDY.toml")
    _add_output_flags(parser)
    return parser


def _add_output_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("results")
    add, one_of = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--out", type=Path, metavar="DIR", help="write Markdown, CSV, JSON, plots and any model")
    add(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="keep the answers here, to resume from; also the results, without --out",
    )
    add("--no-plots", action="store_true", help="write no plots, which need matplotlib")
    one_of("--json", action="store_true", help="print JSON in place of the table")
    one_of("--csv", action="store_true", help="print CSV in place of the table")
