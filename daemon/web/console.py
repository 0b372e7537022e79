"""The console application: its routers, the checks on every request, and its error responses."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from daemon.services.context import NodeContext
from daemon.system.errors import DependencyError
from daemon.system.logs import format_exception_location, logger
from daemon.web.api import create_api_router
from daemon.web.console_service import ConsoleService
from daemon.web.login import LoginRequiredError, create_login_router
from daemon.web.pages import create_page_router
from daemon.web.responses import create_redirect, render_message
from daemon.web.sessions import SessionStore

MAX_BODY_BYTES = 16_384
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def _create_error_response(request: Request, status: int, message: str) -> Response:
    """Respond with JSON to an API request, and with a page to any other."""
    path = request.url.path
    if path.startswith("/api/"):
        headers = {"WWW-Authenticate": "Bearer"} if status == HTTPStatus.UNAUTHORIZED else None
        return JSONResponse({"error": message}, status, headers)
    is_case_action = request.method == "POST" and path.startswith("/cases/")
    return render_message(request, message, is_error=True, back_url=path if is_case_action else "/", status=status)


def _validate_request(request: Request) -> None:
    """Raise `HTTPException` for a request other than GET that is too large or cross-site."""
    if request.method == "GET":
        return
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        message = f"the request must have a Content-Length of at most {MAX_BODY_BYTES} bytes"
        raise HTTPException(HTTPStatus.CONTENT_TOO_LARGE, message)
    # This also protects the login form, which has no CSRF token.
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(HTTPStatus.FORBIDDEN, "cross-site requests are not allowed")


def _handle_http_error(request: Request, error: HTTPException) -> Response:
    return _create_error_response(request, error.status_code, error.detail)


def _handle_validation_error(request: Request, error: RequestValidationError) -> Response:
    message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
    return _create_error_response(request, HTTPStatus.UNPROCESSABLE_CONTENT, message)


def _handle_missing_login(request: Request, error: LoginRequiredError) -> Response:
    return create_redirect("/login")


async def _handle_request(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    try:
        _validate_request(request)
        response = await call_next(request)
    except HTTPException as error:
        response = _handle_http_error(request, error)
    except DependencyError as error:
        response = _create_error_response(request, HTTPStatus.SERVICE_UNAVAILABLE, str(error))
    except Exception as error:
        message = format_exception_location(error)
        logger.error(message, extra={"event": "fault", "part": "console"})
        response = _create_error_response(request, HTTPStatus.INTERNAL_SERVER_ERROR, message)
    response.headers.update(_SECURITY_HEADERS)
    return response


def create_console_app(context: NodeContext, get_problems: Callable[[], list[str]]) -> FastAPI:
    """Create the application for the console's pages and its JSON API."""
    service = ConsoleService(context, get_problems)
    sessions = SessionStore(context.database)
    app = FastAPI(openapi_url=None)
    app.include_router(create_login_router(context.database, sessions))
    app.include_router(create_page_router(service, sessions))
    app.include_router(create_api_router(service))
    app.mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    app.middleware("http")(_handle_request)
    app.exception_handler(HTTPException)(_handle_http_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)
    app.exception_handler(LoginRequiredError)(_handle_missing_login)
    return app
