"""The error for mistakes that a user can mend."""

import contextlib
from collections.abc import Iterator


class UserError(ValueError):
    """Names the file or flag at fault and the mend. Commands print it without a traceback."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")


@contextlib.contextmanager
def as_user_errors() -> Iterator[None]:
    """A file that cannot be read or written is the user's to mend too."""
    try:
        yield
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        raise UserError(f"{where}{error.strerror or first_line(error)}.") from None
