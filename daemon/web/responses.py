"""HTML responses and redirects. Jinja escapes every value that goes into a page."""

from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

_templates = Environment(
    loader=FileSystemLoader(Path(__file__).parent / "templates"), autoescape=True, undefined=StrictUndefined
)


def render_page(request: Request, template_name: str, *, status: int = HTTPStatus.OK, **variables: Any) -> HTMLResponse:
    """Render a template with `variables`, and with the request's `session` (None before login)."""
    session = getattr(request.state, "session", None)
    return HTMLResponse(_templates.get_template(template_name).render(session=session, **variables), status)


def render_message(
    request: Request, message: str, *, is_error: bool, back_url: str, status: int = HTTPStatus.OK
) -> HTMLResponse:
    """Render a page with one message and a link to `back_url`."""
    return render_page(request, "message.html", status=status, message=message, is_error=is_error, back_url=back_url)


def create_redirect(url: str) -> RedirectResponse:
    """Create a redirect that the browser follows with GET, also after a POST."""
    return RedirectResponse(url, HTTPStatus.SEE_OTHER)
