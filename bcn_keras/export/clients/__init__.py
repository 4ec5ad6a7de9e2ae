"""The programs that go beside an export as `client.py`. They need nothing of this package."""
