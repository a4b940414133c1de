"""What the HuggingFace examples share: a federation beside each site alone and pooled data.

Every model takes `rounds * steps` optimizer steps, one after another. A site takes as many
whether it is federated or alone. Pooled training takes them with all the sites' batches at once,
so it sees as many examples as the whole federation does.
"""

import argparse
import copy
import os
import sys
from pathlib import Path
from statistics import fmean

from datasets import concatenate_datasets

from fedcore import ClientData, Federation, executors


def options(description, folder, **sizes):
    """The command line. Each of `sizes` is a flag, with its default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    data = Path(os.environ.get("FEDCORE_DATA", "data")) / folder
    parser.add_argument("--data", type=Path, default=data, help="the data set's folder")
    parser.add_argument("--run-dir", type=Path, help="keep the federation here, and resume it")
    parser.add_argument("--workers", type=int, default=2, help="0 trains in this process")
    parser.add_argument("--mode", choices=["average", "frozen_a", "svd"], default="average")
    parser.add_argument("--only-federated", action="store_true", help="skip the comparisons")
    parser.add_argument("--seed", type=int, default=0)
    for name, default in sizes.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=" ")
    return parser


def parse(parser, argv):
    args = parser.parse_args(argv)
    if not args.data.is_dir():
        sys.exit(
            f"{args.data} is missing. Pass --data, or set FEDCORE_DATA to the folder above it."
        )
    return args


def compare(name, args, *, task, tester, model, sites, test_data, strategy, steps, batch_size, lr):
    """Print a table of test metrics, and return it with the federation's result."""
    table = {}

    def report(row, metrics):
        if not table:
            print(f"\n{name:24}" + "".join(f"{column:>12}" for column in sorted(metrics)))
        table[row] = metrics
        print(f"{row:24}" + "".join(f"{metrics[c]:12.4f}" for c in sorted(metrics)), flush=True)

    def train(row, data, rounds, batch_size, executor, **settings):
        result = Federation(
            task=task,
            model=model,
            clients={site: ClientData(train=rows) for site, rows in data.items()},
            rounds=rounds,
            config={"steps": steps * args.rounds // rounds, "batch_size": batch_size, "lr": lr},
            test_data=test_data,
            test_every=rounds,
            executor=executor,
            seed=args.seed,
            **settings,
            strict=True,
        ).run()
        report(row, result.metrics["test"])
        return result

    executor = executors.Processes(workers=args.workers) if args.workers else executors.InProcess()
    run_dir = args.run_dir and args.run_dir / name
    federated = train(
        "federated", sites, args.rounds, batch_size, executor, strategy=strategy, run_dir=run_dir
    )
    if args.only_federated:
        return table, federated

    # One client for one round is ordinary training.
    for site, rows in sites.items():
        train(f"{site} alone", {site: rows}, 1, batch_size, executors.InProcess())
    alone = [table[f"{site} alone"] for site in sites]
    report("mean site alone", {key: fmean(each[key] for each in alone) for key in alone[0]})
    pooled = {"pooled": concatenate_datasets(list(sites.values()))}
    train("pooled", pooled, 1, batch_size * len(sites), executors.InProcess())
    before = tester(copy.deepcopy(model).eval(), test_data)
    report("untrained", {"loss": before.loss, **before.metrics})
    return table, federated
