"""The `serve` command's job: the routes, and the socket that they listen on."""

import contextlib
import socket
import urllib.parse
from collections.abc import Callable
from typing import Any

import jinja2
import uvicorn
from PIL import Image
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from bcn_keras.console import log
from bcn_keras.dataset.pictures import Picture
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import printable
from bcn_keras.inference.decision import Prediction
from bcn_keras.inference.options import ServeOptions
from bcn_keras.inference.run import StoredRun
from bcn_keras.inference.server import limits, protocol
from bcn_keras.inference.server.batching import Batcher, BusyError

GRACE_SECONDS = 30  # For the open requests, once it is told to stop.

MAX_HEAT_MAPS = 8  # That may wait. Each takes seconds.
OFFLINE = "default-src 'unsafe-inline' blob: data:; connect-src 'self'"


def serve(run: StoredRun, options: ServeOptions, heat_map: Callable[[Picture], bytes]) -> None:
    server = Server(run, options.top_k, heat_map)
    config = uvicorn.Config(
        server.app(),
        lifespan="off",
        ws="none",
        log_level="error",
        timeout_graceful_shutdown=GRACE_SECONDS,
    )
    with _listening(options) as listener, contextlib.suppress(KeyboardInterrupt):
        list(run.outputs([Image.new("RGB", (1, 1))]))  # So that the first client need not wait.
        host = f"[{options.host}]" if ":" in options.host else options.host
        root = f"http://{host}:{listener.getsockname()[1]}"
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
    """`heat_map` gives a picture's as a JPEG, or nothing for a picture that cannot be read."""

    def __init__(self, run: StoredRun, top_k: int, heat_map: Callable[[Picture], bytes]) -> None:
        self.run, self.name = run, printable(run.folder.resolve().name)
        self.top_k = min(top_k, len(run.class_names))
        self.flags = protocol.flag_outputs(run.record.knows_novel)
        self.answers = Batcher(self._answers, limits.MAX_QUEUE)
        self.heat_maps = Batcher(lambda pictures: list(map(heat_map, pictures)), MAX_HEAT_MAPS)

    def app(self) -> Starlette:
        routes = [
            Route("/", self.page),
            Route("/predict", self.upload, methods=["POST"]),
            Route("/explain", self.explain, methods=["POST"]),
        ]
        for model in ("/v1/models/{name}/versions/{version}", "/v1/models/{name}"):
            routes += [
                Route(f"{model}:predict", self.predict, methods=["POST"]),
                Route(f"{model}/metadata", self.metadata),
                Route(model, self.status),
            ]
        handlers: dict[Any, Any] = {
            HTTPException: lambda _, error: limits.refusal(error.status_code, error.detail),
            protocol.MalformedError: lambda _, error: limits.refusal(400, printable(str(error))),
            BusyError: lambda *_: limits.refusal(429, limits.BUSY),
            Exception: lambda _, error: limits.refusal(500, first_line(error)),
        }
        middleware = [Middleware(limits.BoundedBodies)]
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    async def page(self, _: Request) -> Response:
        pages = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
        page = pages.get_template("page.html").render(name=self.name, classes=self.run.class_names)
        return HTMLResponse(printable(page), headers={"Content-Security-Policy": OFFLINE})

    async def status(self, request: Request) -> Response:
        self._require_own(request)
        return JSONResponse(protocol.STATUS)

    async def metadata(self, request: Request) -> Response:
        self._require_own(request)
        return JSONResponse(protocol.metadata(self.name, self.top_k, self.flags))

    async def predict(self, request: Request) -> Response:
        self._require_own(request)
        if request.headers.get("content-type", "").startswith("multipart/"):
            return await self.upload(request)
        question = await run_in_threadpool(protocol.parse, await request.body())
        answers = await self.answers(_few_enough(question.pictures))
        return JSONResponse(protocol.reply(answers, question.in_rows, self.top_k, self.flags))

    async def upload(self, request: Request) -> Response:
        names, pictures = await _uploaded(request)
        rows = [
            {
                **protocol.row(answer, self.top_k, self.flags),
                "file": name,
                "error": answer.error,
                "parent": answer.parent and printable(answer.parent),
                "parent_score": answer.parent_score,
            }
            for name, answer in zip(names, await self.answers(pictures), strict=True)
        ]
        return JSONResponse({"predictions": rows})

    async def explain(self, request: Request) -> Response:
        _, pictures = await _uploaded(request)
        [jpeg] = await self.heat_maps(pictures[:1])
        if not jpeg:
            raise HTTPException(400, "The picture cannot be read.")
        return Response(jpeg, media_type="image/jpeg")

    def _answers(self, pictures: list[Picture]) -> list[Prediction]:
        return list(self.run.answers([[each] for each in pictures], self.top_k, doing=None))

    def _require_own(self, request: Request) -> None:
        name, version = request.path_params["name"], request.path_params.get("version")
        if name != self.name or version not in (None, protocol.VERSION):
            asked = f"Specific({name}, {version})" if version else f"Latest({name})"
            raise HTTPException(404, f"Servable not found for request: {asked}")


async def _uploaded(request: Request) -> tuple[list[str], list[Picture]]:
    """The names and contents of the files, under whichever fields."""
    async with request.form() as form:
        files = _few_enough([x for _, x in form.multi_items() if isinstance(x, UploadFile)])
        if not files:
            raise HTTPException(400, "Send pictures as the files of a multipart form.")
        return [printable(x.filename or "") for x in files], [await x.read() for x in files]


def _few_enough(pictures: list[Any]) -> list[Any]:
    if len(pictures) > limits.MAX_PICTURES:
        raise HTTPException(413, f"A request may hold {limits.MAX_PICTURES} pictures at most.")
    return pictures
