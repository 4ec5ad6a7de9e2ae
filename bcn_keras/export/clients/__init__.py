"""The programs that go into an export's folder as `client.py`. They need nothing of this package."""
