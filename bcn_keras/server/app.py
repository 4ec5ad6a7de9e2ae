"""The `serve` command's job: the routes, and the socket that they listen on."""

import asyncio
import contextlib
import itertools
import socket
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jinja2
import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.files import printable
from bcn_keras.common.parallel import in_lists, in_parallel
from bcn_keras.dataset.pictures import ModelInput
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.inference.decision import Prediction
from bcn_keras.runs.stored_run import TRAINED_ON_BOXES, StoredRun
from bcn_keras.server import limits, pictures, questions, replies
from bcn_keras.server.admission import BUSY, Admission, error_response, is_loopback
from bcn_keras.server.batching import Batcher
from bcn_keras.server.helper import Helper, OverwhelmedError
from bcn_keras.server.options import ServeOptions
from bcn_keras.server.pictures import SentPicture

Result = TypeVar("Result")
# Makes a JPEG from a run's folder and its model's input. It is called in another process.
HeatMap = Callable[[Path, np.ndarray], bytes]

SHUTDOWN_GRACE_SECONDS = 30  # For the open requests, once the server is told to stop.
MAX_BATCH_SIZE = 64
PICTURES_PER_TURN = 16  # After so many of a long request's pictures, other requests get theirs in.
# It lets the page load nothing from elsewhere.
CONTENT_SECURITY_POLICY = (
    "default-src 'unsafe-inline' blob: data:; connect-src 'self'; frame-ancestors 'none'"
)


def serve(run: StoredRun, options: ServeOptions, heat_map: HeatMap) -> None:
    """Answers HTTP requests with a run's model until the process is told to stop."""
    server = Server(run, options.top_k, heat_map)
    if run.record.trained_on_boxes:
        log.warning("%s", TRAINED_ON_BOXES)
    with (
        _open_listener(options) as listener,
        server.reader,
        server.painter,
        contextlib.suppress(KeyboardInterrupt),
    ):
        server.warm_up()
        address, port, *_ = listener.getsockname()
        local_name = options.host.lower() if is_loopback(address) else None
        config = uvicorn.Config(
            server.app(local_name),
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=SHUTDOWN_GRACE_SECONDS,
        )
        _log_urls(options.host, port, server.name)
        uvicorn.Server(config).run([listener])
    log.info("Stopped.")


def _open_listener(options: ServeOptions) -> socket.socket:
    """Opens the listening socket, or raises `UserError` with the reason why it cannot."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise UserError(
            f"Cannot listen on --host={options.host} --port={options.port}: {reason}."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_urls(host: str, port: int, model_name: str) -> None:
    if ":" in host:
        host = f"[{host}]"
    root_url = f"http://{host}:{port}"
    model_url = f"{root_url}/v1/models/{urllib.parse.quote(model_name)}"
    log.info("Try the model at %s/ or send pictures to %s:predict", root_url, model_url)


class Server:
    """The routes that serve one run.

    Its process loads no TensorFlow where ONNX Runtime can answer, and leaves JSON and pictures to
    `reader`.

    Attributes:
        name: The model's name in URLs, which is the run's.
        scalar_outputs: The names of the outputs that have one value for each picture.
        reader: Parses and decodes whatever is sent, within a fixed memory.
        painter: Draws the heat maps, which need TensorFlow.
    """

    def __init__(self, run: StoredRun, top_k: int, heat_map: HeatMap) -> None:
        self.run = run
        self.name = printable(run.name)
        self.top_k = min(top_k, len(run.class_names))
        self.heat_map = heat_map
        self.scalar_outputs = replies.scalar_output_names(run.record.knows_novel)
        self.reader = Helper(limits.READING_SECONDS, limits.READING_MB)
        self.painter = Helper()
        self._batcher = Batcher(self._predict_batch, MAX_BATCH_SIZE)
        self._heat_map_slots = asyncio.Semaphore(limits.MAX_HEAT_MAPS)

    def warm_up(self) -> None:
        """Converts and loads the model, so that the first client need not wait."""
        if self.run.awaits_conversion():
            with Helper() as converter, contextlib.suppress(OverwhelmedError):
                converter(_convert_model, self.run.folder)
        self._predict_batch([np.zeros((1, 1, 3), np.uint8)])

    def app(self, local_name: str | None) -> Starlette:
        """Builds the ASGI application. `Admission` describes `local_name`."""
        routes = [
            Route("/", self.page),
            Route("/predict", self.upload, methods=["POST"]),
            Route("/view", self.view, methods=["POST"]),
            Route("/explain", self.explain, methods=["POST"]),
        ]
        for model in ("/v1/models/{name}/versions/{version}", "/v1/models/{name}"):
            routes += [
                Route(f"{model}:predict", self.predict, methods=["POST"]),
                Route(f"{model}/metadata", self.metadata),
                Route(model, self.status),
            ]
        handlers: dict[Any, Any] = {
            HTTPException: lambda _, error: error_response(error.status_code, error.detail),
            questions.MalformedError: lambda _, error: error_response(400, printable(str(error))),
            questions.TooManyError: lambda *_: error_response(413, questions.TOO_MANY),
            UnreadableError: lambda _, error: error_response(400, f"It cannot be read: {error}."),
            OverwhelmedError: lambda *_: error_response(
                500, "The process that draws heat maps has ended."
            ),
            Exception: lambda _, error: error_response(500, first_line(error)),
        }
        middleware = [Middleware(Admission, local_name)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def page(self, _: Request) -> Response:
        """Returns the page on which a person can try the model."""
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
        page = pages.get_template("page.html").render(
            name=self.name, classes=self.run.class_names, max_megabytes=limits.MAX_BODY_MB
        )
        headers = {"Content-Security-Policy": CONTENT_SECURITY_POLICY}
        return HTMLResponse(printable(page), headers=headers)

    async def status(self, request: Request) -> Response:
        """Answers TF Serving's request for the model's status."""
        self._require_served_model(request)
        return JSONResponse(replies.STATUS)

    async def metadata(self, request: Request) -> Response:
        """Answers TF Serving's request for the model's signatures."""
        self._require_served_model(request)
        return JSONResponse(replies.metadata(self.name, self.top_k, self.scalar_outputs))

    async def predict(self, request: Request) -> Response:
        """Answers TF Serving's predict request, or a multipart upload to the same URL."""
        self._require_served_model(request)
        if request.headers.get("content-type", "").startswith("multipart/"):
            return await self.upload(request)
        parsed = await self._parse_request(request)
        answers = await self._predict_in_turns(parsed.pictures, request)
        reply = replies.predict_reply(answers, parsed.in_rows, self.top_k, self.scalar_outputs)
        return JSONResponse(reply)

    async def upload(self, request: Request) -> Response:
        """Predicts for the files of a multipart form, with each one's name, error and parent."""
        names, files = await _uploaded_files(request)
        answers = await self._predict_in_turns(files, request)
        rows = [
            {
                **replies.prediction_row(answer, self.top_k, self.scalar_outputs),
                "file": name,
                "error": answer.error,
                "parent": None if answer.parent is None else printable(answer.parent),
                "parent_score": answer.parent_score,
            }
            for name, answer in zip(names, answers, strict=True)
        ]
        return JSONResponse({"predictions": rows})

    async def view(self, request: Request) -> Response:
        """Returns a JPEG of the first uploaded picture that shows which part the model sees."""
        _, (file, *_) = await _uploaded_files(request)
        jpeg = await run_in_threadpool(self._read_picture, pictures.preview, file)
        return Response(jpeg, media_type="image/jpeg")

    async def explain(self, request: Request) -> Response:
        """Returns a JPEG of the first uploaded picture's heat map, unless too many are waiting."""
        if self._heat_map_slots.locked():
            raise HTTPException(429, BUSY)
        async with self._heat_map_slots:
            _, (file, *_) = await _uploaded_files(request)
            pixels, *_ = await run_in_threadpool(self._read_picture, pictures.model_input, file)
            jpeg = await run_in_threadpool(self.painter, self.heat_map, self.run.folder, pixels)
        return Response(jpeg, media_type="image/jpeg")

    async def _parse_request(self, request: Request) -> questions.PredictRequest:
        """Parses a predict request's JSON in the `reader` process."""
        body = bytearray()  # `request.body()` would keep it until the reply.
        async for chunk in request.stream():
            body += chunk
        try:
            return await run_in_threadpool(self.reader, questions.parse, body)
        except OverwhelmedError:
            raise HTTPException(413, "The request needs too much memory to read.") from None

    async def _predict_in_turns(
        self, sent: Sequence[SentPicture], request: Request
    ) -> list[Prediction]:
        """Queues a request's pictures a few at a time, and stops if its client has gone."""
        answers: list[Prediction] = []
        for start in range(0, len(sent), PICTURES_PER_TURN):
            if await request.is_disconnected():
                raise HTTPException(400, "The client has gone.")
            answers += await self._batcher(sent[start : start + PICTURES_PER_TURN])
        return answers

    def _predict_batch(self, batch: list[SentPicture]) -> list[Prediction]:
        """Runs the model on a batch, each of whose pictures is a subject of its own."""
        subjects = [[picture] for picture in batch]
        return list(self.run.answers(subjects, self.top_k, title=None, read=self._read_batch))

    def _read_batch(self, batch: Sequence[Any]) -> Iterator[ModelInput | UnreadableError]:
        """Decodes a batch a few pictures at a time, so that the model can start on the first."""
        parts = in_lists(batch, PICTURES_PER_TURN)
        return itertools.chain.from_iterable(in_parallel(self._read_together, parts, threads=1))

    def _read_together(self, batch: list[SentPicture]) -> list[ModelInput | UnreadableError]:
        """Decodes pictures in parallel in the `reader` process, and then any that failed alone."""
        together: list[ModelInput | None] = [None] * len(batch)
        if len(batch) > 1:
            with contextlib.suppress(OverwhelmedError, RuntimeError):  # No room for a thread.
                together = self.reader(pictures.model_inputs, batch, self.run.pictures)
        return [
            found or self._read_alone(sent) for found, sent in zip(together, batch, strict=True)
        ]

    def _read_alone(self, sent: SentPicture) -> ModelInput | UnreadableError:
        try:
            return self._read_picture(pictures.model_input, sent)
        except UnreadableError as error:
            return UnreadableError(str(error))  # Its traceback would hold the file.

    def _read_picture(self, function: Callable[..., Result], sent: SentPicture) -> Result:
        """Calls a function of the `pictures` module in the `reader` process."""
        try:
            return self.reader(function, sent, self.run.pictures)
        except OverwhelmedError:
            raise UnreadableError(pictures.TOO_LARGE) from None

    def _require_served_model(self, request: Request) -> None:
        """Raises TF Serving's 404 if the URL names another model or version."""
        name = request.path_params["name"]
        version = request.path_params.get("version")
        if name != self.name or version not in (None, replies.VERSION):
            asked = f"Specific({name}, {version})" if version else f"Latest({name})"
            raise HTTPException(404, f"Servable not found for request: {asked}")


def _convert_model(folder: Path) -> None:
    """Converts a run's model for ONNX Runtime, which loads TensorFlow."""
    StoredRun.open(folder).convert()


async def _uploaded_files(request: Request) -> tuple[list[str], list[bytes]]:
    """Returns the names and the contents of a multipart form's files, under whichever fields."""
    async with request.form(max_files=limits.MAX_PICTURES) as form:
        files = [value for _, value in form.multi_items() if isinstance(value, UploadFile)]
        if not files:
            raise HTTPException(400, "Send pictures as the files of a multipart form.")
        names = [printable(file.filename or "") for file in files]
        contents = [await file.read() for file in files]
        return names, contents
