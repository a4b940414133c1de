"""What a command from a `fedcore.commands` entry point needs, to look like the built-in ones."""

from fedcore.cli.options import add_experiment_flags, add_run_flags, experiment_of, parser_for
from fedcore.cli.run import conduct
from fedcore.cli.signals import on_stop
from fedcore.cli.text import command, json_line, printable
from fedcore.harness.assembly import seeded_model, task_of
from fedcore.harness.dataset import load_data
from fedcore.harness.registry import is_reference, resolve

__all__ = [
    "add_experiment_flags",
    "add_run_flags",
    "command",
    "conduct",
    "experiment_of",
    "is_reference",
    "json_line",
    "load_data",
    "on_stop",
    "parser_for",
    "printable",
    "resolve",
    "seeded_model",
    "task_of",
]
