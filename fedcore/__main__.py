"""`python -m fedcore` is the `fedcore` command."""

import sys

from fedcore.cli import main

if __name__ == "__main__":
    sys.exit(main())
