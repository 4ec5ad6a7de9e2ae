"""The `cache` command."""

from bcn_keras import cache
from bcn_keras.cache.entries import CacheOptions, show_cache
from bcn_keras.cli import command

if __name__ == "__main__":
    command.run(lambda given: show_cache(**given), CacheOptions, cache.__doc__)
