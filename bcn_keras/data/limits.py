"""The largest pictures that are read, and the depths that they may have."""

MAX_FILE_BYTES = 2**30
MAX_PIXELS = 2**28  # 268 megapixels, above any phone's and all that plain WebP can hold.
# Sensors of fewer bits write them into 16 unscaled. White is the first that no sample exceeds.
WHITE_LEVELS = tuple(2**bits - 1 for bits in (*range(8, 15), 16))
