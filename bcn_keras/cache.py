"""Shows what the cache holds, or clears it. No run or picture of yours is in it.

python -m bcn_keras.cache --clear
"""

from bcn_keras.cli import command
from bcn_keras.common.cache import CacheOptions, show_cache

if __name__ == "__main__":
    command.run(lambda given: show_cache(**given), CacheOptions, __doc__)
