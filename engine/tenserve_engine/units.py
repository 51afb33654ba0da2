"""Sizes in bytes, as people write them in flags, variables and manifests."""

import re
from fractions import Fraction

_PREFIXES = "kmgtpe"
_SIZE = re.compile(
    r"""
    \+? (?P<number>
        [1-9]\d{0,2} (?:,\d{3})+ (?:\.\d+)?       # 1,024
      | (?: \d+ (?:_\d+)* (?:\.\d+)? | \.\d+ ) (?:e\+?\d{1,2})?
    )
    \s* (?: (?P<prefix>[kmgtpe]) (?P<binary>i)? )? (?P<unit>b|bytes?|bit)?
    """,
    re.VERBOSE | re.ASCII,
)
_LONGEST = 64


def parse_size(size: str | float) -> int:
    """The bytes in a size such as `8G`, `512Mi`, `1.5 GiB`, `1,024MB` or `4096`.

    As in Kubernetes, `K`, `M`, `G`, `T`, `P` and `E` are powers of 1000, and with an `i` powers
    of 1024. Case is ignored. Raises `ValueError` for anything else.
    """
    text = str(size).strip().lower()
    match = _SIZE.fullmatch(text) if len(text) <= _LONGEST else None
    if match is None:
        raise ValueError(f"{size!r:.80} is not a size such as 4096, 500MB or 8GiB")
    count = Fraction(re.sub("[,_]", "", match["number"]))
    if match["prefix"]:
        count *= (1024 if match["binary"] else 1000) ** (_PREFIXES.index(match["prefix"]) + 1)
    elif count.denominator != 1:
        raise ValueError(f"{size!r} is not a whole number of bytes; add a unit such as MB or GiB")
    return int(count / 8 if match["unit"] == "bit" else count)
