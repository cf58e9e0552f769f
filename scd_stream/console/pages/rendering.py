"""Renders a page from the Jinja2 templates in templates/. Autoescape keeps row values as text."""

from collections.abc import Callable
from http import HTTPStatus
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined

from scd_stream.backends.factory import is_embedded
from scd_stream.common.http_server import HttpResponse
from scd_stream.console.formatting import format_message, format_time, format_typed_value, truncate_text
from scd_stream.console.invalid_events import list_key_texts
from scd_stream.console.pages.request import NotFoundError, PageRequest
from scd_stream.errors import ScdError, UsageError
from scd_stream.inspection.descriptions import NO_OP_OUTCOMES
from scd_stream.inspection.explain import format_literal, format_values

Context = dict[str, Any]

_environment = Environment(
    loader=PackageLoader("scd_stream.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_environment.filters |= {
    "thousands": "{:,}".format,
    "percent": "{:.2%}".format,
    "utc": format_time,
    "message": format_message,
    "typed": format_typed_value,
    "shorten": truncate_text,
    "literal": format_literal,
    "assignments": format_values,
    "key_texts": list_key_texts,
}
_environment.tests["no_op"] = NO_OP_OUTCOMES.__contains__


class Page(NamedTuple):
    template_name: str
    build_context: Callable[[PageRequest], Context]
    """Raises ScdError. The page then shows its forms and the error. The key `status` overrides the HTTP status."""


def render_page(page: Page, request: PageRequest) -> HttpResponse:
    monitor = request.monitor
    context: Context = {
        "request": request,
        "monitor": monitor,
        "config": monitor.config,
        "is_embedded": is_embedded(monitor.config),
        "column_types": {each.name: each.column.type for each in monitor.schema.columns if not each.dropped},
        "error": None,
        "status": HTTPStatus.OK,
    }
    try:
        request.require_dimension()
        context |= page.build_context(request)
    except ScdError as error:
        context |= {"error": str(error), "status": _get_status(error)}
    html = _environment.get_template(page.template_name).render(context)
    return HttpResponse(context["status"], html.encode(errors="backslashreplace"), "text/html")  # For lone surrogates.


def _get_status(error: ScdError) -> HTTPStatus:
    if isinstance(error, NotFoundError):
        return HTTPStatus.NOT_FOUND
    return HTTPStatus.BAD_REQUEST if isinstance(error, UsageError) else HTTPStatus.SERVICE_UNAVAILABLE
