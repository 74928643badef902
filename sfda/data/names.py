"""Class names as people spell them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from sfda._utils.errors import InputError, abbreviate

# What stands in for a missing label. A model that has such a class keeps it.
_PLACEHOLDER = re.compile(
    r"_*(un|no|not|without)(label+(ed|s)?|sorted|classified|annotated|categori[sz]ed|assigned)"
    r"|#?n[/.]?a\.?|<na>|nan|none|null|nil|\\n|todo|tbd|\(blank\)|[-–—?.]+|-1(\.0+)?"
)


def plain_name(name: str) -> str:
    """What is left of a name without its spelling. Between digits, a gap is part of the name.

    >>> plain_name("Back_Pack"), plain_name("1_1"), plain_name("-1"), plain_name("007")
    ('backpack', '1 1', '-1', '7')
    """
    name = unicodedata.normalize("NFKC", name).strip().casefold()  # macOS stores accents apart.
    if number := re.fullmatch(r"0*([0-9]+)(?:\.0+)?", name):  # A spreadsheet respells numbers.
        return number[1]
    return re.sub(r"(?<!\d) | (?!\d)", "", re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W_])", " ", name))


def match_classes(names: Sequence[str], known: Sequence[str]) -> dict[str, int]:
    """Find each name's index in ``known``, overlooking letter case, spaces, "_" and "-".

    >>> match_classes(["Alarm Clock", "cow", "dog"], ["dog", "alarm_clock"])
    {'Alarm Clock': 1, 'dog': 0}
    """
    exact = {name: index for index, name in enumerate(known)}
    plain = {plain_name(name): index for index, name in enumerate(known)}
    spellings = Counter(map(plain_name, known))
    # Where "a" stands beside "A" in the data, or "7" beside "007", they are two classes.
    symbols = {plain_name(name) for name in names if name in exact and _is_symbol(name)}
    others = [name for name in names if name not in exact and plain_name(name) not in symbols]
    loose = [name for name in others if plain_name(name) in plain]
    if unclear := [name for name in loose if spellings[plain_name(name)] > 1]:
        raise InputError(f"These classes each resemble several others: {abbreviate(unclear)}.")
    matches = {name: plain[plain_name(name)] for name in loose}
    return matches | {name: exact[name] for name in names if name in exact}


def is_placeholder(name: str) -> bool:
    """Whether a name says that there is no label.

    >>> [is_placeholder(name) for name in ("N/A", "Unlabelled", "?", "unknown")]
    [True, True, True, False]
    """
    return bool(_PLACEHOLDER.fullmatch(plain_name(name)))


def spelt_alike(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that differ only in spelling."""
    groups = defaultdict(list)
    for name in names:
        groups[name if _is_symbol(name) else plain_name(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]


def is_typo_of(name: str, other: str) -> bool:
    """Whether one letter was added, dropped, changed or swapped with the next. Digits do not count.

    >>> is_typo_of("dgo", "Dog"), is_typo_of("dogs", "dog"), is_typo_of("grade 4", "grade 3")
    (True, True, False)
    """
    short, long = sorted((plain_name(name), plain_name(other)), key=len)
    if len(short) < 2 or re.sub(r"\d+", "0", short) == re.sub(r"\d+", "0", long):
        return False
    at = next((i for i, letter in enumerate(short) if letter != long[i]), len(short))
    swapped = short[at : at + 2][::-1] + short[at + 2 :]
    return long[at + 1 :] in (short[at:], short[at + 1 :]) or long[at:] == swapped


def _is_symbol(name: str) -> bool:
    return len(name) == 1 or name.isdecimal()
