"""The `serve` command's job: the routes, and the socket that they listen on."""

import asyncio
import contextlib
import socket
import urllib.parse
from collections.abc import Callable, Sequence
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
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.inference.decision import Prediction
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.server import limits, pictures, questions, replies
from bcn_keras.server.admission import BUSY, Admission, is_local, refusal
from bcn_keras.server.batching import Batcher
from bcn_keras.server.helper import Helper, OverwhelmedError
from bcn_keras.server.options import ServeOptions
from bcn_keras.server.pictures import Sent

Result = TypeVar("Result")
# From a run's folder and its model's input to a JPEG. It is called in another process.
HeatMap = Callable[[Path, np.ndarray], bytes]

GRACE_SECONDS = 30  # For the open requests, once it is told to stop.
BATCH = 64
TURN = 16  # The pictures of a long request after which the others get theirs in.
OFFLINE = "default-src 'unsafe-inline' blob: data:; connect-src 'self'; frame-ancestors 'none'"


def serve(run: StoredRun, options: ServeOptions, heat_map: HeatMap) -> None:
    server = Server(run, options.top_k, heat_map)
    with (
        _listening(options) as listener,
        server.reader,
        server.painter,
        contextlib.suppress(KeyboardInterrupt),
    ):
        server.warm_up()
        address, port, *_ = listener.getsockname()
        config = uvicorn.Config(
            server.app(options.host.lower() if is_local(address) else None),
            lifespan="off",
            ws="none",
            log_level="error",
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        host = f"[{options.host}]" if ":" in options.host else options.host
        root = f"http://{host}:{port}"
        model = f"{root}/v1/models/{urllib.parse.quote(server.name)}"
        log.info("Try the model at %s/ or send pictures to %s:predict", root, model)
        uvicorn.Server(config).run([listener])
    log.info("Stopped.")


def _listening(options: ServeOptions) -> socket.socket:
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


class Server:
    """It loads no TensorFlow where ONNX Runtime can answer, and reads nothing itself.

    Attributes:
        reader: Parses and decodes whatever is sent, within a fixed memory.
        painter: Draws the heat maps, which need TensorFlow.
    """

    def __init__(self, run: StoredRun, top_k: int, heat_map: HeatMap) -> None:
        self.run, self.name = run, printable(run.folder.resolve().name)
        self.top_k, self.heat_map = min(top_k, len(run.class_names)), heat_map
        self.flags = replies.flag_outputs(run.record.knows_novel)
        self.reader, self.painter = Helper(limits.READING_SECONDS, limits.READING_MB), Helper()
        self._batcher = Batcher(self._answer_batch, BATCH)
        self._heat_maps = asyncio.Semaphore(limits.MAX_HEAT_MAPS)

    def warm_up(self) -> None:
        """So that the first client need not wait."""
        if self.run.awaits_conversion():
            with Helper() as converter, contextlib.suppress(OverwhelmedError):
                converter(_convert, self.run.folder)
        self._answer_batch([np.zeros((1, 1, 3), np.uint8)])

    def app(self, local_name: str | None) -> Starlette:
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
            HTTPException: lambda _, error: refusal(error.status_code, error.detail),
            questions.MalformedError: lambda _, error: refusal(400, printable(str(error))),
            questions.TooManyError: lambda *_: refusal(413, questions.TOO_MANY),
            UnreadableError: lambda _, error: refusal(400, f"It cannot be read: {error}."),
            OverwhelmedError: lambda *_: refusal(
                500, "The process that draws heat maps has ended."
            ),
            Exception: lambda _, error: refusal(500, first_line(error)),
        }
        middleware = [Middleware(Admission, local_name)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def page(self, _: Request) -> Response:
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
        page = pages.get_template("page.html").render(
            name=self.name, classes=self.run.class_names, max_megabytes=limits.MAX_BODY_MB
        )
        return HTMLResponse(printable(page), headers={"Content-Security-Policy": OFFLINE})

    async def status(self, request: Request) -> Response:
        self._require_own(request)
        return JSONResponse(replies.STATUS)

    async def metadata(self, request: Request) -> Response:
        self._require_own(request)
        return JSONResponse(replies.metadata(self.name, self.top_k, self.flags))

    async def predict(self, request: Request) -> Response:
        self._require_own(request)
        if request.headers.get("content-type", "").startswith("multipart/"):
            return await self.upload(request)
        question = await self._question(request)
        answers = await self._answers(question.pictures, request)
        return JSONResponse(replies.reply(answers, question.in_rows, self.top_k, self.flags))

    async def upload(self, request: Request) -> Response:
        names, files = await _uploaded(request)
        rows = [
            {
                **replies.row(answer, self.top_k, self.flags),
                "file": name,
                "error": answer.error,
                "parent": answer.parent and printable(answer.parent),
                "parent_score": answer.parent_score,
            }
            for name, answer in zip(names, await self._answers(files, request), strict=True)
        ]
        return JSONResponse({"predictions": rows})

    async def view(self, request: Request) -> Response:
        _, (file, *_) = await _uploaded(request)
        jpeg = await run_in_threadpool(self._read, pictures.view, file)
        return Response(jpeg, media_type="image/jpeg")

    async def explain(self, request: Request) -> Response:
        if self._heat_maps.locked():
            raise HTTPException(429, BUSY)
        async with self._heat_maps:
            _, (file, *_) = await _uploaded(request)
            pixels, _ = await run_in_threadpool(self._read, pictures.model_input, file)
            jpeg = await run_in_threadpool(self.painter, self.heat_map, self.run.folder, pixels)
        return Response(jpeg, media_type="image/jpeg")

    async def _question(self, request: Request) -> questions.Question:
        body = bytearray()  # `request.body()` would keep it until the reply.
        async for part in request.stream():
            body += part
        try:
            return await run_in_threadpool(self.reader, questions.parse, body)
        except OverwhelmedError:
            raise HTTPException(413, "The request needs too much memory to read.") from None

    async def _answers(self, sent: Sequence[Sent], request: Request) -> list[Prediction]:
        answers: list[Prediction] = []
        for start in range(0, len(sent), TURN):
            if await request.is_disconnected():
                raise HTTPException(400, "The client has gone.")
            answers += await self._batcher(sent[start : start + TURN])
        return answers

    def _answer_batch(self, batch: list[Sent]) -> list[Prediction]:
        def read(sent: Any) -> tuple[np.ndarray, str]:
            return self._read(pictures.model_input, sent)

        return list(self.run.answers([[x] for x in batch], self.top_k, doing=None, read=read))

    def _read(self, make: Callable[..., Result], sent: Sent) -> Result:
        try:
            return self.reader(make, sent, self.run.pictures)
        except OverwhelmedError:
            raise UnreadableError(pictures.TOO_LARGE) from None

    def _require_own(self, request: Request) -> None:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != self.name or version not in (None, replies.VERSION):
            asked = f"Specific({name}, {version})" if version else f"Latest({name})"
            raise HTTPException(404, f"Servable not found for request: {asked}")


def _convert(folder: Path) -> None:
    StoredRun.open(folder).convert()


async def _uploaded(request: Request) -> tuple[list[str], list[bytes]]:
    """The names and contents of the files, under whichever fields."""
    async with request.form(max_files=limits.MAX_PICTURES) as form:
        if not (files := [x for _, x in form.multi_items() if isinstance(x, UploadFile)]):
            raise HTTPException(400, "Send pictures as the files of a multipart form.")
        return [printable(x.filename or "") for x in files], [await x.read() for x in files]
