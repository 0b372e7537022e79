"""Validating config.yaml, with the line number of each error."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, Tag, ValidationError
from pydantic_core import ErrorDetails

from daemon.config.schema import Config
from daemon.config.values import ConfigProblem, KeyPath, format_suggestion
from daemon.config.yaml_document import YamlDocument, YamlError


class ConfigError(Exception):
    """The config is invalid. The message has one line for each error."""


def _iter_model_types(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_model_types(argument)


def _iter_route_types(annotation: Any) -> Iterator[tuple[str, type[BaseModel]]]:
    """Yield the workflow name and the route type of each member of a tagged union."""
    arguments = get_args(annotation)
    for argument in arguments:
        if isinstance(argument, Tag):
            yield argument.tag, arguments[0]
        else:
            yield from _iter_route_types(argument)


def _get_valid_keys(model_type: type[BaseModel], path: KeyPath) -> list[str]:
    for part in path:
        if isinstance(part, str) and part in model_type.model_fields:
            model_type = next(_iter_model_types(model_type.model_fields[part].annotation), model_type)
    return [field.alias or name for name, field in model_type.model_fields.items()]


def _format_unknown_key(path: KeyPath, config_type: type[Config], route_types: Mapping[str, type[BaseModel]]) -> str:
    key = str(path[-1])
    if path[0] != "routes":
        return f"unknown key; {format_suggestion(key, _get_valid_keys(config_type, path[:-1]))}"
    workflow_name = str(path[2])
    keys_by_workflow = {name: _get_valid_keys(route_type, path[3:-1]) for name, route_type in route_types.items()}
    if any(key in keys for keys in keys_by_workflow.values()):
        return f"the {workflow_name} workflow has no such setting"
    return f"unknown key; {format_suggestion(key, keys_by_workflow[workflow_name])}"


def _format_invalid_value(error: ErrorDetails) -> str:
    value = error["input"]
    match error["type"]:
        case "missing":
            return "this key is missing"
        case _ if value is None:
            return "this key needs a value"
        case "literal_error" | "enum":
            choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
            return f'"{value}" is not allowed; {format_suggestion(str(value), choices)}'
        case "string_pattern_mismatch" if error["loc"][-1] == "dask":
            return "expected tls://HOST:PORT"
        case "model_type" | "dict_type":
            return 'expected "key: value" entries here'
        case "tuple_type":
            return 'expected a list here: entries that start with "- ", or [a, b]'
    return error["msg"].removeprefix("Value error, ")


def _convert_error(error: ErrorDetails, config_type: type[Config]) -> ConfigProblem:
    path = error["loc"]
    route_types = dict(_iter_route_types(config_type.model_fields["routes"].annotation))
    if error["type"] == "union_tag_invalid":
        name = error["ctx"]["tag"]
        return (*path, "workflow"), f'"{name}" is not allowed; {format_suggestion(name, list(route_types))}'
    is_unknown_key = error["type"] == "extra_forbidden"
    message = _format_unknown_key(path, config_type, route_types) if is_unknown_key else _format_invalid_value(error)
    if path[:1] == ("routes",):
        path = path[:2] + path[3:]  # pydantic inserts the name of the workflow after the index
    return path, message


def load_config(path: Path, config_type: type[Config]) -> Config:
    """Load a config, whose relative paths start at the directory of `path`. Raises `ConfigError`."""
    document = YamlDocument(path)
    try:
        config = config_type.model_validate(document.read_values(), context={"directory": path.parent})
        problems = list(config.iter_problems())
    except YamlError as error:
        raise ConfigError(str(error)) from error
    except ValidationError as validation_error:
        errors = validation_error.errors()
        # A list whose only entry is invalid is also reported as too short.
        parent_paths = {error["loc"][:length] for error in errors for length in range(len(error["loc"]))}
        problems = [_convert_error(error, config_type) for error in errors if error["loc"] not in parent_paths]
    if problems:
        raise ConfigError("\n".join(document.format_error(*problem) for problem in problems))
    return config
