"""The memory of a `serve` that it starts itself, under the requests that cost it most."""

import base64
import contextlib
import gzip
import http.client
import io
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import ExifTags, Image

from experiments.benchmarks.timing import serve

CLIENTS = 8
PHOTO = (8192, 6144)  # A phone's 50 megapixels.
GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def serving(run: str) -> Iterator[tuple[psutil.Process, str, str]]:
    """The server, its address and the path to send pictures to."""
    command = [sys.executable, "-m", "bcn_keras.serve", f"--workdir={run}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address, path = re.findall(r"http://([^/]+)(\S+)", server.stdout.readline())[-1]
            yield psutil.Process(server.pid), address, path
        finally:
            server.terminate()
            server.communicate()


def megabytes_of(processes: Iterable[psutil.Process]) -> float:
    """Resident, with a library that they share counted for each."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def _request(contents: bytes) -> bytes:
    return json.dumps({"instances": [{"b64": base64.b64encode(contents).decode()}]}).encode()


def _saved(picture: Image.Image, kind: str, **options: Any) -> bytes:
    picture.save(file := io.BytesIO(), kind, **options)
    return _request(file.getvalue())


def _pixels(rows: bytes) -> bytes:
    return b'{"signature_name": "serving_pixels", "instances": [%s]}' % rows.rstrip(b",")


def _bodies(photo: str) -> dict[str, tuple[Callable[[], bytes], bool]]:
    """Each request, and whether it must get an answer."""
    large, exif = Image.open(photo).resize(PHOTO), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise = np.random.default_rng(0).integers(0, 256, (4000, 4000, 3), np.uint8)
    row = b"[%s]," % b",".join([b"[255,255,255]"] * 1820)
    return {
        "a body of 64 MB": (lambda: _saved(Image.fromarray(noise), "BMP"), True),
        "the most `pixels` that it takes": (lambda: _pixels(b"[%s]" % (row * 1820)[:-1]), True),
        "a 1-bit PNG of 16,000 × 16,000": (
            lambda: _saved(Image.new("1", [16_000] * 2), "PNG"),
            False,
        ),
        "a WebP of 50 megapixels": (
            lambda: _saved(Image.new("RGBA", PHOTO), "WEBP", method=0),
            False,
        ),
        "12 million empty lists": (lambda: _pixels(b"[]," * 12_000_000), False),
        "10 million fractions, zipped": (
            lambda: gzip.compress(_pixels(b"0.5," * 9_999_000), 1),
            False,
        ),
        "a long string among numbers": (
            lambda: _pixels(b'[[["%s",0,0]%s]]' % (b"a" * 10**6, b",[0,0,0]" * 10**6)),
            False,
        ),
        "a JPEG of 50 megapixels, on its side": (lambda: _saved(large, "JPEG", exif=exif), True),
        "the same as a PNG": (lambda: _saved(large, "PNG", compress_level=1), True),
    }


def peaks(run: str, photo: str) -> dict[str, float]:
    """For each request, sent by several clients at once, of the server and its helper together."""
    found = {}
    with serving(run) as (server, address, path), ThreadPoolExecutor(CLIENTS) as pool:

        def is_answered(body: bytes) -> bool:
            connection = http.client.HTTPConnection(address)
            headers = {"Content-Encoding": "gzip"} if body.startswith(GZIP) else {}
            connection.request("POST", path, body, headers)
            reply = json.load(connection.getresponse())
            return "predictions" in reply and reply["predictions"][0]["valid"]

        for name, (make, must_answer) in _bodies(photo).items():
            body, peak = make(), 0.0
            replies = [pool.submit(is_answered, body) for _ in range(CLIENTS)]
            while not all(each.done() for each in replies):
                peak = max(peak, megabytes_of([server, *server.children()]))
                time.sleep(0.005)
            assert sum(each.result() for each in replies) >= must_answer, name
            assert is_answered(_request(Path(photo).read_bytes())), name
            found[name] = peak
    return found


if __name__ == "__main__":
    serve(peaks)
