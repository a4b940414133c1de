import signal
from pathlib import Path

import pytest

COMMANDS = """
from fedcore.errors import InvalidInput, RunFailed

def main(argv):
    if argv[0].isdigit():
        return int(argv[0])
    raise {"input": InvalidInput, "run": RunFailed, "stop": KeyboardInterrupt}[argv[0]]("why")
"""


@pytest.fixture
def plugin(fedcore):
    Path("ending_command.py").write_text(COMMANDS)
    Path("ending-1.dist-info").mkdir()
    Path("ending-1.dist-info/METADATA").write_text("Name: ending\nVersion: 1\n")
    Path("ending-1.dist-info/entry_points.txt").write_text(
        "[fedcore.commands]\nend = ending_command:main\nunloadable = no_such_module:main\n"
    )


@pytest.mark.parametrize(
    ("how", "status"), [("0", 0), ("7", 7), ("input", 2), ("run", 1), ("stop", 130)]
)
def test_an_installed_command_gets_the_usual_statuses(fedcore, plugin, how, status):
    before = signal.getsignal(signal.SIGTERM)
    ended = fedcore("end", how)
    assert ended.status == status
    assert ended.err == ("fedcore: why\n" if status in (1, 2) else "")
    assert signal.getsignal(signal.SIGTERM) == before


def test_help_lists_commands_without_loading_them(fedcore, plugin):
    shown = fedcore("--help")
    assert shown.status == 0
    assert {"run", "bench", "end", "unloadable"} <= set(shown.out.split())


@pytest.mark.parametrize("name", ["run", "bench", "show", "events", "export", "predict", "verify"])
def test_each_command_has_help(fedcore, name):
    assert fedcore("help", name).out.startswith(f"usage: fedcore {name}")


def test_a_mistyped_command_names_the_nearest(fedcore):
    assert fedcore("exprot") == (
        2,
        "",
        "fedcore: There is no command 'exprot'. Did you mean 'export'?\n",
    )
