"""Errors that the user can fix, and helpers for their messages."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """Reported without a traceback. The message names the file or setting, and the fix."""


def check_argument(condition: object, message: str) -> None:
    """Raises UserError with `message` if `condition` is falsy."""
    if not condition:
        raise UserError(message)


def check_integer(name: str, value: object, minimum: int) -> None:
    check_argument(
        type(value) is int and value >= minimum,
        f"{name} must be an integer >= {minimum}, not {value!r}.",
    )


def check_number(name: str, value: object, minimum: float = 0) -> None:
    check_argument(
        isinstance(value, int | float) and value >= minimum,
        f"{name} must be a number >= {minimum}, not {value!r}.",
    )


def format_list(items: Sequence[str], max_count: int = 10) -> str:
    """Returns up to `max_count` items as indented lines, to append to a message."""
    overflow = [f"and {len(items) - max_count:,} more"] if len(items) > max_count else []
    return "".join(f"\n  {item}" for item in [*items[:max_count], *overflow])


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" with the closest of `choices`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""
