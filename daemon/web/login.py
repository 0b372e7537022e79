"""The login page, the session cookie and the CSRF check of forms."""

import secrets
from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Depends, Form, HTTPException, Request, Response

from daemon.database.node_database import NodeDatabase
from daemon.web.responses import create_redirect, render_page
from daemon.web.sessions import LoginError, Session, SessionStore
from daemon.web.slices import start_loading_kernels


class LoginRequiredError(Exception):
    """The request has no valid session."""


def _get_cookie_name(request: Request) -> str:
    # The name includes the port, because a browser sends a host's cookies to all of its ports.
    _, port = request.scope["server"]
    return f"regfuse{port}"


def authenticate_request(request: Request, sessions: SessionStore) -> None:
    """Store the session of the request's cookie in `request.state`, or raise `LoginRequiredError`."""
    session_id = request.cookies.get(_get_cookie_name(request), "")
    is_automatic_refresh = "x-live" in request.headers
    session = sessions.find_session(session_id, is_user_activity=not is_automatic_refresh)
    if session is None:
        raise LoginRequiredError
    request.state.session = session


async def _verify_csrf_token(request: Request) -> Session:
    session = request.state.session
    form = await request.form()
    token = str(form.get("token", ""))
    if not secrets.compare_digest(token.encode(), session.csrf_token.encode()):
        raise HTTPException(HTTPStatus.FORBIDDEN, "the form does not belong to this session; reload the page")
    return session


# The session of an authenticated request whose form contains that session's CSRF token.
FormSession = Annotated[Session, Depends(_verify_csrf_token)]


def create_login_router(database: NodeDatabase, sessions: SessionStore) -> APIRouter:
    """Create the routes of /login, the only ones that require no authentication."""
    router = APIRouter()

    @router.get("/login")
    def show_login_form(request: Request) -> Response:
        has_passwords = any(user.has_password for user in database.users.list_users())
        return render_page(request, "login.html", error="", has_passwords=has_passwords)

    @router.post("/login")
    def log_in(
        request: Request, user_name: Annotated[str, Form(alias="name")] = "", password: Annotated[str, Form()] = ""
    ) -> Response:
        client_address = request.client.host if request.client else ""
        try:
            session = sessions.log_in(user_name.strip(), password, client_address)
        except LoginError as error:
            return render_page(request, "login.html", status=error.status, error=str(error), has_passwords=True)
        start_loading_kernels()
        response = create_redirect("/")
        is_https = request.url.scheme == "https"
        response.set_cookie(_get_cookie_name(request), session.id, httponly=True, samesite="strict", secure=is_https)
        return response

    return router
