"""Errors that a user can act on. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

_MAX_PROBLEMS_SHOWN = 20


class PointRftError(Exception):
    """Invalid input, or a run that must not continue. The message names the cause."""


class Interrupted(BaseException):
    """A signal stopped the command. The message says how to resume."""


def raise_if_errors(subject: str, problems: Sequence[str]) -> None:
    """Raises one error that lists `problems`, if there are any."""
    if not problems:
        return
    lines = [
        f"{subject}: {len(problems)} problem{'s' * (len(problems) > 1)}",
        *problems[:_MAX_PROBLEMS_SHOWN],
    ]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append(f"and {len(problems) - _MAX_PROBLEMS_SHOWN} more")
    raise PointRftError("\n  ".join(lines))


def raise_if_changed(subject: str, stored: Mapping[str, object], current: Mapping[str, object]) -> None:
    """Raises one error that lists each key whose values differ. A missing key has the value None."""
    changes = []
    for key in {**stored, **current}:
        stored_value, current_value = stored.get(key), current.get(key)
        if stored_value == current_value:
            continue
        change = f"{key} was {stored_value!r}, and is now {current_value!r}"
        is_unreadable = key.endswith(("fingerprint", "ids"))
        changes.append(f"{key} changed" if is_unreadable else change)
    raise_if_errors(subject, changes)


def find_closest_match(name: str, candidates: Iterable[str], cutoff: float = 0.0) -> str | None:
    return next(iter(difflib.get_close_matches(name, list(candidates), n=1, cutoff=cutoff)), None)
