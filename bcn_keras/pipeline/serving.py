"""The `serve` command's job."""

import contextlib
import functools
import io
import socket
import urllib.parse
from typing import TYPE_CHECKING

import uvicorn
from PIL import Image

from bcn_keras.console import log
from bcn_keras.data.in_memory import Picture, read_pixels
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.errors import UserError
from bcn_keras.pipeline.settings import ServeSettings
from bcn_keras.runs.run import Run
from bcn_keras.serving.server import Server

if TYPE_CHECKING:
    from bcn_keras.reports.saliency import Saliency

GRACE_SECONDS = 30  # For the open requests, once it is told to stop.


def serve(run: Run, settings: ServeSettings) -> None:
    server = Server(run, settings.top_k, HeatMaps(run))
    config = uvicorn.Config(
        server.app(),
        lifespan="off",
        ws="none",
        log_level="error",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    with _listening(settings) as listener, contextlib.suppress(KeyboardInterrupt):
        list(run.outputs([Image.new("RGB", (1, 1))]))  # So that the first client need not wait.
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        root = f"http://{host}:{listener.getsockname()[1]}"
        model = f"{root}/v1/models/{urllib.parse.quote(server.name)}"
        log.info("Try the model at %s/ or send pictures to %s:predict", root, model)
        uvicorn.Server(config).run([listener])
    log.info("Stopped.")


def _listening(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise UserError(
            f"Cannot listen on --host={settings.host} --port={settings.port}: {reason}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class HeatMaps:
    """They need gradients, so the first one loads TensorFlow."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @functools.cached_property
    def _saliency(self) -> "Saliency":
        model = self.run.model
        from bcn_keras.reports.saliency import Saliency

        return Saliency(model)

    def __call__(self, picture: Picture) -> bytes:
        from bcn_keras.reports import drawing

        file = io.BytesIO()
        with contextlib.suppress(UnreadableError):
            pixels = read_pixels(picture, self.run.pictures)
            label = int(self._saliency.logits(pixels[None]).argmax())
            heat = self._saliency.gradcam(pixels, label)
            drawing.heated(pixels, heat).save(file, "JPEG", quality=90)
        return file.getvalue()
