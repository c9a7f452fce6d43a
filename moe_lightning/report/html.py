"""Shows sections as one HTML page that needs no other file, and in which users' text stays text."""

import base64
from collections.abc import Sequence

import jinja2

from moe_lightning.report.sections import Section


def html_page(title: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moe_lightning.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["data_url"] = data_url
    return environment.get_template("page.html").render(title=title, sections=sections)


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
