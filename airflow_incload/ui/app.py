"""The web app: its routes, the headers of every answer, and how errors are reported."""

from __future__ import annotations

from pathlib import Path

from airflow.api_fastapi.core_api.security import get_user
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from airflow_incload.core.errors import IncloadError, RefusedError, TransientError
from airflow_incload.ui import actions, listing, paths, row_pages, stream_pages
from airflow_incload.ui.render import STATIC, html

LARGEST_BODY = 1_000_000
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'self'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def create_app() -> ASGIApp:
    app = FastAPI(openapi_url=None, dependencies=[Depends(get_user)])
    for module in (listing, stream_pages, row_pages, actions):
        app.include_router(module.router)
    app.add_api_route("/static/{name}", _static)
    for kind in (HTTPException, RequestValidationError, IncloadError):
        app.add_exception_handler(kind, _error_response)
    return _with_limits_and_headers(app)


def _with_limits_and_headers(app: ASGIApp) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        # FastAPI reads a body before it asks who sent it.
        headers = Headers(scope=scope)
        too_large = "transfer-encoding" in headers or int(headers.get("content-length", 0)) > LARGEST_BODY
        refusal = JSONResponse({"error": f"A request must state its length, of up to {LARGEST_BODY:,} bytes."}, 413)
        responder = refusal if too_large else app
        await responder(scope, receive, send_with_headers)

    return guarded


def _static(name: str) -> Response:
    files: dict[str, Path] = {path.name: path for path in STATIC.iterdir()}
    if name not in files:
        raise HTTPException(404)
    return FileResponse(files[name], headers={"Cache-Control": "private, max-age=86400"})


def _status_of(error: Exception) -> int:
    if isinstance(error, TransientError):
        return 503
    return 409 if isinstance(error, RefusedError) else 422


def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            status = error.status_code
            text = error.detail
        case RequestValidationError():
            status = 422
            text = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        case _:
            status = _status_of(error)
            text = str(error)
    if request.method != "GET" and (status == 401 or text == "Invalid JWT token"):
        status = 401
        text = "Your login has expired. Log in again in another tab, and then try once more here."
    if request.method != "GET" or "text/html" not in request.headers.get("accept", ""):
        return JSONResponse({"error": text}, status)
    if status == 401:
        here = f"{request.url.path}?{request.url.query}".rstrip("?")
        return RedirectResponse(paths.airflow("api", "v2", "auth", "login", next=here), 303)
    return html("error.html", status, status=status, text=text)
