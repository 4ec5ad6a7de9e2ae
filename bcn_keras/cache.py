"""Shows what the cache holds, or clears it. No run or picture of yours is in it.

python -m bcn_keras.cache --clear
"""

from bcn_keras.cli import command
from bcn_keras.features import housekeeping
from bcn_keras.pipeline.settings import CacheSettings

if __name__ == "__main__":
    command.run(lambda given: housekeeping.show(**given), CacheSettings, __doc__)
