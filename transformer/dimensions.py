"""The sizes that a user gives to symbolic dimensions, and to budgets."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral

from shardwright.errors import ShardwrightError, nearest

DimSizes = Mapping[str, int | tuple[int, int]]
"""For each name, one size or both ends of a range."""

_SIZES = re.compile(r"\s*([0-9]{1,18})\s*(?:\.\.\s*([0-9]{1,18})\s*)?")
_BYTES = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_dims(texts: Iterable[str] | None) -> dict[str, int | tuple[int, int]]:
    """The sizes in options such as `batch=2` and `seq=1..512`."""
    dims: dict[str, int | tuple[int, int]] = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")
        name, found = name.strip(), _SIZES.fullmatch(sizes)
        if not name or not found:
            raise ShardwrightError(
                f"--dim {text!r} is not a size. Write NAME=SIZE or NAME=LOW..HIGH, such as batch=2."
            )
        size = int(found[1]) if found[2] is None else (int(found[1]), int(found[2]))
        if dims.setdefault(name, size) != size:
            raise ShardwrightError(f"--dim gives {name!r} twice. Give one size, or LOW..HIGH.")
    check_dims(dims, dims)
    return dims


def check_dims(dims: DimSizes | None, known_names: Iterable[str]) -> None:
    """Refuse a name that is no symbolic dimension, and a size that is none."""
    known = list(known_names)
    for name, size in (dims or {}).items():
        if name not in known:
            raise ShardwrightError(
                f"no input has a symbolic dimension {name!r}. {nearest(str(name), known)}"
            )
        low, high = ends(size) if not isinstance(size, tuple | list) or len(size) == 2 else (1, 0)
        if not (isinstance(low, Integral) and isinstance(high, Integral) and 0 <= low <= high):
            raise ShardwrightError(
                f"the dimension {name!r} cannot be {size!r}. Give a whole number that is not "
                "negative, or the lower and then the upper end of a range."
            )


def ends(size: int | tuple[int, int]) -> tuple[int, int]:
    """The least and the greatest of the sizes given for one dimension."""
    return (size[0], size[1]) if isinstance(size, tuple | list) else (size, size)


def parse_bytes(amount: int | str) -> int:
    """A number of bytes, from that or from text such as `500MB` and `4GiB`."""
    if not (found := _BYTES.fullmatch(str(amount))):
        raise ShardwrightError(f"{amount!r} is not a size. Write it as 500MB, 4GiB or in bytes.")
    power = " kmgt".index((found[2] or " ").lower())
    return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
