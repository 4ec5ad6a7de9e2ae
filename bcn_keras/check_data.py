"""Finds damaged files, duplicates, muddled names and likely wrong labels. It changes no file.

python -m bcn_keras.check_data --data=photos --output=checks
"""

from typing import Any

import bcn_keras
from bcn_keras.checks.options import CheckOptions
from bcn_keras.cli import command

if __name__ == "__main__":
    usual: dict[str, Any] = {"output": CheckOptions.output}  # From Python, nothing is written.
    command.run(lambda given: bcn_keras.check(**usual | given), CheckOptions, __doc__)
