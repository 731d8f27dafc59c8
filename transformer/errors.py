"""The errors that a user can cause."""

from collections.abc import Iterable


class ShardwrightError(Exception):
    """The input or call is wrong or unsupported. The message says what, where and what to do."""

    exit_code = 2


class Infeasible(ShardwrightError):
    """The call is right, and the answer is no: nothing to split, a budget that cannot be met."""

    exit_code = 1


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the names most like a mistyped one."""
    import difflib

    known = list(dict.fromkeys(names))
    if close := difflib.get_close_matches(name, known, n=3, cutoff=0.5):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    if not known:
        return "There are none."
    return f"The names are {', '.join(map(repr, known[:6]))}{', ...' if known[6:] else '.'}"
