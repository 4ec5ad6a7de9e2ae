"""Starts a `serve`, and measures its memory under the requests that cost it most."""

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
from typing import Any, NamedTuple

import numpy as np
import psutil
from PIL import ExifTags, Image

from experiments.benchmarks.timing import run_workload

NUM_CLIENTS = 8
LARGE_PHOTO_SIZE = (8192, 6144)  # A phone's 50 megapixels.
MAX_PIXELS_SIDE = 1820  # Of the largest square that the server takes as a list of numbers.
EXIF_ON_ITS_SIDE = 6
GZIP_MAGIC = b"\x1f\x8b"
SECONDS_BETWEEN_SAMPLES = 0.005


class RunningServer(NamedTuple):
    """A `serve` that is ready for requests.

    Attributes:
        address: Its host and port.
        predict_path: The path to send pictures to.
    """

    process: psutil.Process
    address: str
    predict_path: str

    def processes(self) -> list[psutil.Process]:
        """Returns the server's process and its children, which decode the pictures."""
        return [self.process, *self.process.children()]


@contextlib.contextmanager
def serving(run: str) -> Iterator[RunningServer]:
    """Serves a run on a free port for as long as the block lasts."""
    command = [sys.executable, "-m", "bcn_keras.serve", f"--workdir={run}", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            # Its first line of output ends with the URL for predictions.
            address, path = re.findall(r"http://([^/]+)(\S+)", server.stdout.readline())[-1]
            yield RunningServer(psutil.Process(server.pid), address, path)
        finally:
            server.terminate()
            server.communicate()


def resident_megabytes(processes: Iterable[psutil.Process]) -> float:
    """Returns the processes' total resident memory. A library that they share counts for each."""
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def picture_request(contents: bytes) -> bytes:
    """Returns the body of a request that holds the `contents` of one picture file."""
    return json.dumps({"instances": [{"b64": base64.b64encode(contents).decode()}]}).encode()


def _encoded_request(picture: Image.Image, file_format: str, **options: Any) -> bytes:
    """Returns the body of a request that holds a picture saved with Pillow's `options`."""
    file = io.BytesIO()
    picture.save(file, file_format, **options)
    return picture_request(file.getvalue())


def _pixels_request(instances: bytes) -> bytes:
    """Returns the body of a request for `serving_pixels`. The `instances` may end in a comma."""
    return b'{"signature_name": "serving_pixels", "instances": [%s]}' % instances.rstrip(b",")


def _white_square(side: int) -> bytes:
    """Returns the pixels of a white square as JSON lists."""
    row = b"[%s]" % b",".join([b"[255,255,255]"] * side)
    return b"[%s]" % b",".join([row] * side)


class _CostlyRequest(NamedTuple):
    """A request that takes much of the server's memory.

    Attributes:
        make_body: Builds its body, which is large, when its turn comes.
        must_be_answered: Whether it must get a prediction. The others may be refused.
    """

    make_body: Callable[[], bytes]
    must_be_answered: bool = False


def _costly_requests(photo: str) -> dict[str, _CostlyRequest]:
    """Returns the requests by their titles. Two of them hold the `photo`, enlarged."""
    large = Image.open(photo).resize(LARGE_PHOTO_SIZE)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = EXIF_ON_ITS_SIDE
    noise = np.random.default_rng(0).integers(0, 256, (4000, 4000, 3), np.uint8)
    return {
        "a body of 64 MB": _CostlyRequest(
            lambda: _encoded_request(Image.fromarray(noise), "BMP"), must_be_answered=True
        ),
        "the most `pixels` that it takes": _CostlyRequest(
            lambda: _pixels_request(_white_square(MAX_PIXELS_SIDE)), must_be_answered=True
        ),
        "a 1-bit PNG of 16,000 × 16,000": _CostlyRequest(
            lambda: _encoded_request(Image.new("1", (16_000, 16_000)), "PNG")
        ),
        "a WebP of 50 megapixels": _CostlyRequest(
            lambda: _encoded_request(Image.new("RGBA", LARGE_PHOTO_SIZE), "WEBP", method=0)
        ),
        "12 million empty lists": _CostlyRequest(lambda: _pixels_request(b"[]," * 12_000_000)),
        "10 million fractions, zipped": _CostlyRequest(
            lambda: gzip.compress(_pixels_request(b"0.5," * 9_999_000), compresslevel=1)
        ),
        "a long string among numbers": _CostlyRequest(
            lambda: _pixels_request(b'[[["%s",0,0]%s]]' % (b"a" * 10**6, b",[0,0,0]" * 10**6))
        ),
        "a JPEG of 50 megapixels, on its side": _CostlyRequest(
            lambda: _encoded_request(large, "JPEG", exif=exif), must_be_answered=True
        ),
        "the same as a PNG": _CostlyRequest(
            lambda: _encoded_request(large, "PNG", compress_level=1), must_be_answered=True
        ),
    }


def _is_answered(server: RunningServer, body: bytes) -> bool:
    """Sends a request, and returns whether it gets a valid prediction."""
    connection = http.client.HTTPConnection(server.address)
    headers = {"Content-Encoding": "gzip"} if body.startswith(GZIP_MAGIC) else {}
    connection.request("POST", server.predict_path, body, headers)
    reply = json.load(connection.getresponse())
    return "predictions" in reply and reply["predictions"][0]["valid"]


def peaks(run: str, photo: str) -> dict[str, float]:
    """Returns the peak megabytes of the server and its children for each costly request.

    Several clients send the request at once. The server must still answer the `photo` afterwards.
    """
    peak_by_request = {}
    with serving(run) as server, ThreadPoolExecutor(NUM_CLIENTS) as pool:
        for name, request in _costly_requests(photo).items():
            body = request.make_body()
            replies = [pool.submit(_is_answered, server, body) for _ in range(NUM_CLIENTS)]
            peak = 0.0
            while not all(reply.done() for reply in replies):
                peak = max(peak, resident_megabytes(server.processes()))
                time.sleep(SECONDS_BETWEEN_SAMPLES)
            answered = [reply.result() for reply in replies]
            if request.must_be_answered:
                assert any(answered), name
            assert _is_answered(server, picture_request(Path(photo).read_bytes())), name
            peak_by_request[name] = peak
    return peak_by_request


if __name__ == "__main__":
    run_workload(peaks)
