"""How much the server takes. Together these keep a small model's memory under 1 GB."""

MAX_BODY_MB = 64  # Of one request, once unzipped.
MAX_HELD_MB = 96  # Of all that are open.
OPEN_REQUEST_KB = 128  # What one counts for before its body comes.
MAX_PICTURES = 4096  # In one request.
MAX_VALUES = 10_000_000  # In one request. With their lists, Python needs some 35 bytes for each.
MAX_MEGAPIXELS = 52  # Of a picture, which takes 4 bytes a pixel, and is held twice at most.
READING_MB, READING_SECONDS = 450, 60  # For parsing one request, or decoding one picture.
MAX_HEAT_MAPS = 8  # That may wait.
BODY_SECONDS, LINGER_SECONDS = 120, 5
