"""`python -m bench [NAME] ...` runs `bench/NAME`'s `main(argv)`; the default is `speed`."""

import importlib
import pkgutil
import sys
from pathlib import Path


def main(argv: list[str]) -> int:
    folders = pkgutil.iter_modules([str(Path(__file__).parent)])
    names = [module.name for module in folders if module.ispkg]
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: python -m bench [{' | '.join(names)}] [options]\nThe default is speed.")
        return 0
    name = argv.pop(0) if argv and not argv[0].startswith("-") else "speed"
    if name not in names:
        print(f"There is no benchmark {name!r}. Choose from: {', '.join(names)}.", file=sys.stderr)
        return 2
    status: int = importlib.import_module(f"bench.{name}").main(argv)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
