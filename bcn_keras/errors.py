"""The error for mistakes that a user can mend."""


class UserError(ValueError):
    """Names the file or flag at fault and the mend. Commands print it without a traceback."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to what fits inside a message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300].rstrip(". ")
