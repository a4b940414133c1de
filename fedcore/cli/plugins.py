"""Helpers for adding a command that looks like the built-in ones.

An entry point in the group `fedcore.commands` names a function `main(argv: list[str]) -> int`,
which is imported only when its command is chosen. An `InvalidInput` from it exits with status 2,
and any other `FedcoreError` with 1. The stop signals reach it as `KeyboardInterrupt`.
"""

from fedcore.cli.bench import compare, swept
from fedcore.cli.given import given_settings
from fedcore.cli.options import (
    add_experiment_flags,
    add_run_flags,
    experiment_of,
    parser_for,
    with_flags,
)
from fedcore.cli.run import conduct
from fedcore.cli.signals import on_stop
from fedcore.cli.study import StudyFile
from fedcore.cli.text import command, json_line, printable
from fedcore.engine.job_scheduler import BY_DESIGN
from fedcore.harness.assembly import parts_of, seeded_model, task_of
from fedcore.harness.dataset import load_data
from fedcore.harness.exporting import save_model
from fedcore.harness.history import best_checkpoint
from fedcore.harness.registry import describe, is_reference, resolve
from fedcore.harness.sweep import cells
from fedcore.harness.timing import WorkerStarts
from fedcore.work.failures import error_cause

__all__ = [
    "BY_DESIGN",
    "StudyFile",
    "WorkerStarts",
    "add_experiment_flags",
    "add_run_flags",
    "best_checkpoint",
    "cells",
    "command",
    "compare",
    "conduct",
    "describe",
    "error_cause",
    "experiment_of",
    "given_settings",
    "is_reference",
    "json_line",
    "load_data",
    "on_stop",
    "parser_for",
    "parts_of",
    "printable",
    "resolve",
    "save_model",
    "seeded_model",
    "swept",
    "task_of",
    "with_flags",
]
