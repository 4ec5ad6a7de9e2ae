"""The flag of every command on a finished run."""

from bcn_keras.common.options import Options, option


class RunOptions(Options):
    """What every command on a finished run has."""

    workdir: str = option("", "The run folder.")
