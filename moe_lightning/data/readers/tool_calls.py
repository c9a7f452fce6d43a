"""Reads a chat's tools and its calls of them, into the form that chat templates expect.

A table gives every mapping in a column the keys of all, with null for those that it lacks. So the nulls of
a record that comes from a table are dropped. Those within a string of JSON are always the author's own.
"""

import json
from typing import Any

from moe_lightning.errors import UserError

Tool = dict[str, Any]
Call = dict[str, Any]


def read_tools(value: Any, is_from_table: bool) -> list[Tool]:
    tools = _mappings(value, "its tools", is_from_table)
    for tool in tools:
        function = tool.get("function", tool)
        if isinstance(function, dict) and isinstance(function.get("parameters"), str):
            function["parameters"] = _json_object(function["parameters"], "the parameters of a tool")
    return tools


def read_calls(value: Any, is_from_table: bool) -> list[Call]:
    """Each call has a `function` with a `name`, and with `arguments` that are a mapping."""
    return [_read_call(call) for call in _mappings(value, "its tool calls", is_from_table)]


def _read_call(call: Call) -> Call:
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:
        about_call: Call = {key: call.pop(key) for key in ("id", "type") if key in call}
        call = {**about_call, "type": "function", "function": call}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function with a name. Fix the record")
    unread = [key for key in function if key not in ("name", "arguments") and function[key] is not None]
    if unread and function.get("arguments") is None:
        raise UserError(f"a tool call has {unread[0]!r} and no 'arguments'. Rename that key")
    arguments = _json_object(function.get("arguments") or {}, f"the arguments of {function['name']!r:.40}")
    return {**call, "function": {**function, "arguments": arguments}}


def _mappings(value: Any, what: str, is_from_table: bool) -> list[dict[str, Any]]:
    """A list of mappings. It may come as just one, and the list or each mapping as a string of JSON."""
    if isinstance(value, str):
        value = _decoded(value, what) if value.strip() else None
    elif is_from_table:
        value = _without_nulls(value)
    if not value:
        return []
    items = value if isinstance(value, list) else [value]
    return [_json_object(item, what) for item in items]


def _json_object(value: Any, what: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = _decoded(value, what)
    if not isinstance(value, dict):
        raise UserError(f"{what} are {value!r:.40}, where a JSON object should be. Fix the record")
    return value


def _decoded(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        raise UserError(f"{what} are not valid JSON: {text!r:.40}. Fix the record") from None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        return [_without_nulls(inner) for inner in value]
    return value
