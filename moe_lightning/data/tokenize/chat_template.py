"""Renders a tokenizer's chat template as transformers does, in jinja's sandbox: a template is not trusted."""

import json
from collections.abc import Mapping
from datetime import date
from functools import lru_cache, partial
from typing import NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from moe_lightning.errors import UserError

# Some templates write today's date, and a chat's tokens must not change overnight.
FIXED_DATE = date(2025, 1, 1)


class _GenerationTag(Extension):
    """Some templates put {% generation %} round an answer. It writes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Refuses to store the names through which Python would call into a template's values."""

    def __init__(self, /, *args: Mapping[str, object], **values: object) -> None:
        super().__init__()
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: object) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name}")
        super().__setitem__(name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(8)
def _compiled(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # jinja's would escape HTML
    # These are lambdas because a class or a bound method would give a template its other attributes too.
    environment.globals |= {
        "raise_exception": _refuse,
        "strftime_now": lambda form: FIXED_DATE.strftime(form),
        "namespace": lambda *args, **values: _Namespace(*args, **values),
        "dict": lambda *args, **values: dict(*args, **values),
    }
    return environment.from_string(template)


def render(template: str, variables: Mapping[str, object]) -> str:
    try:
        return _compiled(template).render({"tools": None, "documents": None, **variables})
    except Exception as error:  # a template's expressions can raise anything
        reason = " ".join(str(error).split())
        raise UserError(
            f"the tokenizer's chat template fails on this chat ({reason}). Change the chat, or the template"
        ) from error
