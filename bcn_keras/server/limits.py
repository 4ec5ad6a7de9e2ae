"""The server's limits. Together they keep a small model's memory under 1 GB."""

MAX_BODY_MB = 64  # One request's body, once unzipped.
MAX_HELD_MB = 96  # All the open requests together.
OPEN_REQUEST_KB = 128  # What a request counts for before its body comes.
MAX_PICTURES = 4096  # In one request.
MAX_VALUES = 10_000_000  # In one request. With their lists, Python needs some 35 bytes for each.
MAX_MEGAPIXELS = 52  # Of a picture, which takes 4 bytes a pixel, and is held twice at most.
READING_MB = 450  # The memory for parsing one request, or decoding one picture.
READING_SECONDS = 60  # The time for the same.
MAX_HEAT_MAPS = 8  # The requests for one that may be open at once.
BODY_SECONDS = 120  # The time within which a body must arrive.
LINGER_SECONDS = 5  # How long a refused client may go on sending.
