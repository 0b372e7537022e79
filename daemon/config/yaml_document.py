"""Parsing config.yaml into plain values while keeping the line number of each."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from daemon.config.values import KeyPath

MAX_FILE_BYTES = 1_000_000
MAX_VALUE_COUNT = 50_000
MAX_NESTING_DEPTH = 20
_NON_BREAKING_SPACE = "\N{NO-BREAK SPACE}".encode()


class YamlError(Exception):
    """The file cannot be read as YAML, or exceeds a limit."""


class YamlDocument:
    """A YAML file whose scalars all stay strings, so that an AE title such as NO or 0123 is kept as typed."""

    def __init__(self, file_path: Path) -> None:
        self._file_path = file_path
        self._line_numbers: dict[KeyPath, int] = {(): 1}

    def format_error(self, path: KeyPath, message: str) -> str:
        """Prefix `message` with the file, the line and the dotted key of `path`."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        line_number = next(self._line_numbers[prefix] for prefix in prefixes if prefix in self._line_numbers)
        dotted_key = ".".join(part for part in path if isinstance(part, str))
        return ": ".join(filter(None, (f"{self._file_path}, line {line_number}", dotted_key, message)))

    def _convert_scalar(self, node: yaml.ScalarNode, path: KeyPath) -> str | None:
        def get_variable(match: re.Match[str]) -> str:
            if match[1] not in os.environ:
                raise YamlError(self.format_error(path, f"the environment variable {match[1]} is not set"))
            return os.environ[match[1]]

        if node.style is None and node.value in ("", "~", "null"):
            return None
        return re.sub(r"\$\{(\w+)\}", get_variable, node.value)

    def _convert_mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value.strip() if isinstance(key_node, yaml.ScalarNode) else "?"
            key_path = (*path, key)
            previous_line_number = self._line_numbers.get(key_path)
            self._line_numbers[key_path] = key_node.start_mark.line + 1
            if key in values:
                raise YamlError(self.format_error(key_path, f"this key is already on line {previous_line_number}"))
            values[key] = self._convert_node(value_node, key_path)
        merge_sources = values.pop("<<", [])
        merged_values: dict[str, Any] = {}
        for source in merge_sources if isinstance(merge_sources, list) else [merge_sources]:
            if not isinstance(source, dict):
                raise YamlError(self.format_error((*path, "<<"), "only a mapping can be merged"))
            merged_values = source | merged_values
        return merged_values | values

    def _convert_node(self, node: yaml.Node, path: KeyPath) -> Any:
        self._line_numbers.setdefault(path, node.start_mark.line + 1)
        if len(self._line_numbers) > MAX_VALUE_COUNT or len(path) > MAX_NESTING_DEPTH:
            message = f"a config has at most {MAX_VALUE_COUNT} values, nested {MAX_NESTING_DEPTH} deep"
            raise YamlError(self.format_error(path[:1], message))
        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node, path)
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, path)
        return [self._convert_node(item, (*path, index)) for index, item in enumerate(node.value)]

    def _format_syntax_error(self, error: yaml.MarkedYAMLError, content: bytes) -> str:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{self._file_path}, line {line_number}: not valid YAML: {error.problem}"
        if _NON_BREAKING_SPACE in content:
            return f"{message}; replace the non-breaking spaces in the file with ordinary ones"
        if "\\t" in str(error.problem):
            return f"{message}; indent with spaces, not tabs"
        return message

    def read_values(self) -> Any:
        """Read the file, substituting environment variables and merge keys. Raises `YamlError`."""
        try:
            if self._file_path.stat().st_size > MAX_FILE_BYTES:
                raise YamlError(f"{self._file_path}: a config has at most {MAX_FILE_BYTES:,} bytes")
            content = self._file_path.read_bytes()
            root = yaml.compose(content, yaml.BaseLoader)
        except OSError as error:
            raise YamlError(f"{self._file_path}: {error.strerror}") from error
        except yaml.MarkedYAMLError as error:
            raise YamlError(self._format_syntax_error(error, content)) from error
        except yaml.YAMLError as error:
            raise YamlError(f"{self._file_path}: not valid text; save the file as UTF-8") from error
        except RecursionError as error:
            raise YamlError(f"{self._file_path}: a config is nested at most {MAX_NESTING_DEPTH} deep") from error
        return self._convert_node(root, ()) if root else {}
