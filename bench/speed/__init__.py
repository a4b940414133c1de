"""fedcore beside pfl, Flower and a plain loop: `python -m bench --workloads mlp`."""


def main(argv: list[str]) -> int:
    # The peers' venvs import this package for their runners, and have none of what this needs.
    from bench.speed import command

    return command.main(argv)
