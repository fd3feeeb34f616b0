"""The errors that a user can act on."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake in the input. The message is one line that names the cause and the remedy."""


class DataError(UserError):
    """One that was found while a run's data was read."""


class RunError(Exception):
    """Work that was asked for correctly but could not finish, such as a save to a full disk."""


class Diverged(RunError):
    """Training whose gradients or scores have stopped being finite."""


def unknown(kind: str, name: str, choices: Iterable[str]) -> UserError:
    """The error for a name that is not among `choices`, with the nearest one as a hint."""
    names = list(choices)
    nearest = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


@contextmanager
def blaming(source: object) -> Iterator[None]:
    """Say where the mistake is, for settings that came from a file."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


@contextmanager
def blaming_data() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise DataError(str(error)) from error
