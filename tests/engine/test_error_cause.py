"""The one line that stands for an error in warnings, on a terminal and in the dashboard."""

import pytest

from fedcore.work.failures import error_cause, failure


def plain():
    raise ValueError("the cause\n\n  and advice\nOn many lines: the end")


def chained():
    try:
        {}["first"]
    except KeyError as error:
        raise ValueError("the cause\nmore") from error


def introduced():
    raise ValueError("\n\tthe cause\n\tanother")


def noted():
    error = ValueError("the cause")
    error.add_note("A note.")
    raise error


def grouped():
    try:
        plain()
    except ValueError as error:
        raise ExceptionGroup("tasks failed", [error]) from None


def deep(levels=400):
    return (lambda: deep(levels - 1))() if levels else plain()


@pytest.mark.parametrize("act", [plain, chained, introduced, noted, grouped, deep])
def test_of_a_traceback_it_is_the_first_line_of_the_last_exception(act):
    with pytest.raises((ValueError, ExceptionGroup)) as caught:
        act()
    assert error_cause(failure("a", caught.value).problem) == "ValueError: the cause"


@pytest.mark.parametrize(
    ("text", "cause"), [("timed out", "timed out"), ("It died.\nTry again.", "It died."), ("", "")]
)
def test_of_other_text_it_is_the_first_line(text, cause):
    assert error_cause(text) == cause
