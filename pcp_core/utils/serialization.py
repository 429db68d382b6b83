"""Strict reading of JSON and YAML, within limits of size and nesting."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from pcp_core.errors import PcpError, format_error
from pcp_core.utils.yaml_types import apply_hint

_MAX_MEBIBYTES = {"JSON": 32, "YAML": 1}
_MAX_YAML_VALUES = 100_000
_MAX_DEPTH = 32


def _read_bytes(path: Path, file_type: str) -> bytes:
    if path.stat().st_size > (limit := _MAX_MEBIBYTES[file_type]) << 20:
        raise PcpError(f"{path} is larger than {limit} MiB, the limit for a {file_type} file.")
    return path.read_bytes()


def read_versioned_json(path: Path, max_format: int) -> Any:
    return parse_versioned_json(_read_bytes(path, "JSON"), path, max_format)


def parse_versioned_json(data: bytes, path: Path | str, max_format: int) -> Any:
    try:
        content = json.loads(data)
    except RecursionError as error:
        raise _create_depth_error(path) from error
    except ValueError as error:
        raise PcpError(f"{path} is not valid JSON ({error}).") from error
    _check_depth(content, path)
    actual = content.get("format") if isinstance(content, dict) else None
    if isinstance(actual, int) and not 1 <= actual <= max_format:
        remedy = " Upgrade pcp." if actual > max_format else ""
        raise PcpError(f"{path} has format {actual}; expected 1 to {max_format}.{remedy}")
    return content


def _check_depth(content: Any, origin: object) -> None:
    level = [content]
    for _ in range(_MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        level = [part for c in containers for part in (c.values() if isinstance(c, dict) else c)]
    if containers:
        raise _create_depth_error(origin)


def _create_depth_error(origin: object) -> PcpError:
    return PcpError(f"{origin} is nested more than {_MAX_DEPTH} levels deep, the limit.")


class _StrictLoader(yaml.SafeLoader):
    def __init__(self, text: str | bytes, origin: str) -> None:
        super().__init__(text)
        self.origin, self.value_count = origin, 0
        self.node_sizes: dict[Any, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count values while parsing, since aliases can expand a small file without bound."""
        start_count, is_alias = self.value_count, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # An aliased node without a size is still being parsed, so it contains itself.
        self.value_count += self.node_sizes.get(node, _MAX_YAML_VALUES + 1) if is_alias else 1
        self.node_sizes[node] = self.value_count - start_count
        if self.value_count > _MAX_YAML_VALUES:
            raise PcpError(f"{self.origin} holds more than {_MAX_YAML_VALUES:,} values, the limit.")
        return node

    def construct_decimal(self, node: Any) -> int:
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen_keys = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen_keys:
                    problem = f"duplicate key '{key.value}'"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    pass


# YAML 1.1 parses 1e-3 and 08 as strings, and 010 as 8.
_EXPONENT_NOTATION = re.compile(r"^[-+]?[\d.]*\d\.?[eE][-+]?\d+$")
for _cls in (_StrictLoader, _Dumper):
    _cls.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_NOTATION, "-+0123456789.")
    _cls.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^0\d+$"), ["0"])
_StrictLoader.add_constructor("tag:yaml.org,2002:int", _StrictLoader.construct_decimal)


def read_yaml(path: Path, hint: Any = Any) -> Any:
    """Read a YAML file, with its scalars typed as the type `hint` expects them."""
    return parse_yaml(_read_bytes(path, "YAML"), str(path), hint)


def parse_yaml(text: str | bytes, origin: str, hint: Any = Any) -> Any:
    try:
        loader = _StrictLoader(text, origin)
        node = loader.get_single_node()
        content = node and loader.construct_document(apply_hint(node, hint, loader))
    except PcpError:
        raise
    except RecursionError as error:
        raise _create_depth_error(origin) from error
    except yaml.MarkedYAMLError as error:
        location = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise PcpError(f"{origin}{location} is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise PcpError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error
    except ValueError as error:
        raise PcpError(f"{origin} is not valid YAML ({format_error(error)}).") from error
    _check_depth(content, origin)
    return content


def format_yaml(content: Any) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
