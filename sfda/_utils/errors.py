"""The error for a mistake that the user can mend."""

import math
import re
from collections.abc import Iterable
from typing import get_args


class InputError(ValueError):
    """A wrong path, setting, model or image. The message is one line and names the fix."""


def parser_error(message: str) -> InputError:
    """Keep the cause from jsonargparse's message, without the other types that it tried."""
    noise = r"Does not validate against|Subtypes:|Errors:|Given value|NoneType|Expected a path"
    lines = [line.strip(" -") for line in message.splitlines() if not re.search(noise, line)]
    return InputError(" ".join(lines) or message)


def check_range(name: str, value: float, low: float = 0.0, high: float = math.inf) -> float:
    """Return ``value`` if it lies in [low, high]."""
    if not low <= value <= high:
        raise InputError(f"{name} must lie in [{low:g}, {high:g}], got {value}.")
    return value


def positive(name: str, value: float) -> float:
    """Return ``value`` if it is above zero."""
    if not value > 0:
        raise InputError(f"{name} must be above 0, got {value}.")
    return value


def check_choice(name: str, value: object, choices: object) -> None:
    """Refuse a ``value`` that the Literal type ``choices`` does not list."""
    if value not in get_args(choices):
        raise InputError(f"{name} must be one of {get_args(choices)}, got {value!r}.")


def abbreviate(names: Iterable[object], most: int = 5) -> str:
    """List names for a message.

    >>> abbreviate("abcdefg")
    'a, b, c, d, e and 2 more'
    """
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
