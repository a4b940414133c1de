"""`python -m tests.devices.fake ARGUMENTS` is `python ARGUMENTS` with the fake device."""

import os
import sys

from tests.devices.fake import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment())
