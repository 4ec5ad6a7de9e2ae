"""Paths of pictures that lie inside the TFRecord shards of a TFDS set, and are no files."""

import io
import os
import re
from typing import BinaryIO, NamedTuple, Self

RECORD_HEADER_BYTES = 12  # A record's length, and the checksum of that.
RECORD_FOOTER_BYTES = 4
PATH_ENDING = re.compile(r"@([^@/\\]+\.tfrecord-\d+-of-\d+):(\d+):(\d+):(\d+)$")


class ShardSlice(NamedTuple):
    """The bytes of one picture in a shard.

    Attributes:
        shard: The shard's path.
        record_offset: Where the picture's record begins in the shard.
        start: Where the picture begins in the record's data.
        length: The picture's size in bytes.
    """

    shard: str
    record_offset: int
    start: int
    length: int

    @classmethod
    def parse(cls, path: str) -> Self | None:
        """Returns the slice that a path of `as_path` stands for, or `None` for any other path."""
        ending = PATH_ENDING.search(path) if "@" in path else None
        if not ending:
            return None
        shard_name, *numbers = ending.groups()
        return cls(os.path.join(os.path.dirname(path), shard_name), *map(int, numbers))

    def as_path(self, name: str) -> str:
        """Returns a path for the picture, which sorts by its `name`."""
        folder, shard_name = os.path.split(self.shard)
        place = f"{shard_name}:{self.record_offset}:{self.start}:{self.length}"
        return os.path.join(folder, f"{name}@{place}")

    def read(self) -> bytes:
        """Reads the picture's bytes."""
        with open(self.shard, "rb") as file:
            file.seek(self.record_offset + RECORD_HEADER_BYTES + self.start)
            return file.read(self.length)


def file_of(path: str) -> str:
    """Returns the file that holds a picture: its shard, or else the path itself."""
    in_shard = ShardSlice.parse(path)
    return in_shard.shard if in_shard else path


def open_bytes(path: str) -> BinaryIO:
    """Opens a picture's file, or its slice of a shard."""
    in_shard = ShardSlice.parse(path)
    return io.BytesIO(in_shard.read()) if in_shard else open(path, "rb")
