"""Convert between JSON and the records of format.py, whose annotations say what is valid."""

import json
import types
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import attrs

from cmdbuf.errors import Code, Error
from cmdbuf.validation import shown

Item = TypeVar("Item")
_Parser = Callable[[Any, str], Any]  # takes a value, and what to call it in an error
_DESCRIPTIONS = {
    int: "a whole number below 2**62",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def damage(fault: str) -> Error:
    """Return the error for a file that does not keep to the format."""
    return Error(Code.INVALID_VALUE, f"the file is damaged: {fault}")


def fields_of(record: Any) -> dict[str, Any]:
    """Return the fields of a record that differ from their defaults."""
    return {
        field.name: value
        for field in attrs.fields(type(record))
        if (value := getattr(record, field.name)) != field.default
    }


def loads(text: bytes, what: str) -> dict[str, Any]:
    """Return the object that some JSON stands for."""
    try:
        return _checked(dict, json.loads(text.decode()), what)
    except RecursionError:
        raise damage(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise damage(f"{what} is not JSON ({error})") from None


def parse(kind: type[Item], value: Any, what: str) -> Item:
    """Return a record from its JSON form, or raise if a field is missing, unknown or invalid."""
    return _parser(kind)(value, what)  # type: ignore[arg-type]


def item(items: Sequence[Item], number: int, what: str) -> Item:
    """Return the item that a record refers to."""
    if number >= len(items):
        raise damage(f"there is no {what} {number}")
    return items[number]


def require_keys(given: Mapping[str, Any], required: Any, allowed: Any, what: str) -> None:
    """Raise unless an object has all the required keys, and only allowed ones."""
    if not given.keys() <= allowed:
        raise damage(f"{what} has the unknown key {shown(min(given.keys() - allowed))}")
    if not given.keys() >= required:
        raise damage(f"{what} lacks the key {min(required - given.keys())!r}")


def _checked(kind: Any, value: Any, what: str) -> Any:
    if type(value) is not kind or (kind is int and not 0 <= value < 2**62):
        raise damage(f"{what} must be {_DESCRIPTIONS[kind]}, not {shown(value)}")
    return value


@cache
def _parser(kind: Any) -> _Parser:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):  # with None
        inner = _parser(parts[0])
        return lambda value, what: None if value is None else inner(value, what)
    if origin is list:
        inner = _parser(parts[0])
        return lambda value, what: [inner(each, what) for each in _checked(list, value, what)]
    if origin is dict:
        inner = _parser(parts[1])
        return lambda value, what: {
            k: inner(v, what) for k, v in _checked(dict, value, what).items()
        }
    if origin is Literal:
        return lambda value, what: _one_of(parts, value, what)
    if attrs.has(kind):
        return _record_parser(kind)
    return lambda value, what: _checked(kind, value, what)


def _one_of(choices: tuple[str, ...], value: Any, what: str) -> Any:
    if value not in choices:
        raise damage(f"{what} must be one of {', '.join(choices)}, not {shown(value)}")
    return value


def _record_parser(kind: Any) -> _Parser:
    parsers = {field.name: _parser(field.type) for field in attrs.fields(kind)}
    required = {field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING}

    def parse_record(value: Any, what: str) -> Any:
        require_keys(_checked(dict, value, what), required, parsers.keys(), what)
        return kind(**{name: parsers[name](each, name) for name, each in value.items()})

    return parse_record
