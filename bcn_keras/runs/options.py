"""The flag of every command on a finished run."""

from bcn_keras.common.options import Options, option


class RunOptions(Options):
    """The options that every command on a finished run has."""

    workdir: str = option("", "The run folder.")
