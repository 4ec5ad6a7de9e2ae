"""The error for mistakes that a user can mend."""

import contextlib
from collections.abc import Iterator


class UserError(ValueError):
    """A mistake that a user can mend. Commands print it without a traceback.

    Its message names the file or flag at fault, and how to mend it.
    """


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's error, cut to what fits inside a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """Turns an `OSError` into a `UserError`, since a bad file is the user's to mend too."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{where}{error.strerror or first_line(error)}.") from None
