"""The base of every file schema."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from pcp_core.errors import PcpError, format_suggestion

# By pydantic's error type, or by its prefix. The placeholders are filled from the error's context.
_EXPECTED_VALUES = {
    "int": "an integer",
    "float": "a number",
    "finite_number": "a finite number",
    "bool": "true or false",
    "string": "a string",
    "string_pattern_mismatch": "a string that matches {pattern}",
    "list": "a list",
    "tuple": "a list",
    "dict": "a mapping of keys to values",
    "model": "a mapping of keys to values",
    "dataclass": "a mapping of keys to values",
    "datetime": "a date and time",
    "invalid_key": "a string as the key",
    "literal_error": "{expected}",
    "enum": "{expected}",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than": "a number below {lt:.10g}",
    "less_than_equal": "at most {le:.10g}",
    "multiple_of": "a multiple of {multiple_of}",
    "too_short": "a length of at least {min_length}",
    "too_long": "a length of at most {max_length}",
}


class Schema(BaseModel):
    """A pydantic model that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def validate_content(cls, content: Any, path: Path | str) -> Self:
        """Validate the `content` of the file `path`, and report all errors together."""
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise PcpError(f"{path}: {' '.join(cls.format_errors(error))}") from error

    @classmethod
    def get_field_hint(cls, key: str, siblings: Mapping[str, Any]) -> Any:
        """Return the type hint of `key`, which may depend on the other keys of the mapping."""
        return cls.model_fields[key].annotation if key in cls.model_fields else Any

    @classmethod
    def format_errors(cls, error: ValidationError, prefix: Sequence[str] = ()) -> list[str]:
        """Return one sentence for each entry of `error`, starting with its key."""
        sentences = []
        for details in error.errors():
            parts = [str(part) for part in details["loc"] if not _is_union_tag(str(part))]
            key = ".".join([*prefix, *parts]) or "top level"
            if details["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
                suggestion = format_suggestion(parts[-1], _list_keys(cls, parts[:-1]))
                sentences.append(f"unknown key '{key}'.{suggestion}")
            else:
                sentences.append(f"{key}: {_format_details(details)}.")
        return list(dict.fromkeys(sentences))


class Settings(Schema):
    """A schema for user-written files, where `true` is not a number. A task's options use it."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


def _is_union_tag(part: str) -> bool:
    """Detect a union member's tag or type, which pydantic inserts into an error's location."""
    is_builtin = part in ("str", "int", "float", "bool")
    return is_builtin or part.startswith(("<", "list[", "dict[", "literal[", "function-"))


def _format_details(details: Mapping[str, Any]) -> str:
    kind, context = details["type"], details.get("ctx", {})
    if "error" in context and kind in ("value_error", "assertion_error"):
        return str(context["error"]).rstrip(".")
    if kind.startswith("missing"):
        return "this key is required"
    actual = reprlib.repr(details["input"])
    template = _EXPECTED_VALUES.get(kind.removeprefix("string_"), _EXPECTED_VALUES.get(kind))
    if template := template or _EXPECTED_VALUES.get(kind.partition("_")[0]):
        return f"expected {template.format(**context)}, got {actual}"
    return f"{actual} is invalid ({kind.replace('_', ' ')})"


def _list_keys(schema: type[BaseModel], path: Sequence[str]) -> list[str]:
    for part in path:
        if field := schema.model_fields.get(part):
            schema = next(_iterate_schemas(field.annotation), schema)
    return list(schema.model_fields)


def _iterate_schemas(hint: Any) -> Iterator[type[BaseModel]]:
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        yield hint
    for argument in get_args(hint):
        yield from _iterate_schemas(argument)
