"""Finds damaged files, duplicates, muddled names and likely wrong labels. It changes no file.

python -m bcn_keras.check_data --data=photos --output=checks
"""

from typing import Any

from bcn_keras.audit.settings import AuditSettings
from bcn_keras.cli import command


def _main(given: dict[str, Any]) -> None:
    with command.loading_tensorflow():
        from bcn_keras.audit.job import check_data
    check_data(AuditSettings.from_values(given))


if __name__ == "__main__":
    command.run(_main, AuditSettings, __doc__)
