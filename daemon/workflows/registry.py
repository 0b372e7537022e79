"""The registered workflows, and the config and record types that follow from them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Union, override

from pydantic import Discriminator, Field, GetJsonSchemaHandler, Tag
from pydantic_core import CoreSchema

from daemon.config.loading import load_config
from daemon.config.routes import DEFAULT_WORKFLOW, Route
from daemon.config.schema import Config
from daemon.config.values import ConfigProblem, format_suggestion
from daemon.domain.quality_record import QualityRecord, read_quality_record
from daemon.domain.series import SeriesRecord
from daemon.workflows.head.definition import HeadWorkflow
from daemon.workflows.liver.definition import LiverWorkflow
from daemon.workflows.protocol import AnyWorkflow

_workflows: dict[str, AnyWorkflow] = {}


def register_workflow(workflow: AnyWorkflow) -> None:
    """Make `workflow` available to the configs that are loaded from now on."""
    _workflows[workflow.name] = workflow


register_workflow(HeadWorkflow())
register_workflow(LiverWorkflow())


def get_workflow(name: str) -> AnyWorkflow:
    """Return the registered workflow called `name`."""
    return _workflows[name]


def _get_workflow_name(route: Any) -> str:
    if isinstance(route, Route):
        return route.workflow
    name = route.get("workflow") if isinstance(route, Mapping) else None
    return name.strip().lower() if isinstance(name, str) else DEFAULT_WORKFLOW


@dataclass(frozen=True)
class _WorkflowSchema:
    """Adds the names of a workflow and of its outputs to the JSON Schema of its routes, for completion in editors."""

    workflow: AnyWorkflow

    def __get_pydantic_json_schema__(self, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        reference = handler(core_schema)
        schema = handler.resolve_ref_schema(reference)
        schema["properties"]["workflow"] = {"const": self.workflow.name, "title": "Workflow"}
        if self.workflow.name != DEFAULT_WORKFLOW:
            schema["required"] = sorted({*schema["required"], "workflow"})
        for outputs_schema in schema["properties"]["send"]["patternProperties"].values():
            outputs_schema["items"] = {"enum": [spec.name for spec in self.workflow.outputs]}
        return reference


def _iter_output_problems(route: Route) -> Iterator[tuple[str, str]]:
    output_names = [spec.name for spec in get_workflow(route.workflow).outputs]
    for peer_name, names in route.send.items():
        for name in names:
            if name not in output_names:
                suggestion = format_suggestion(name, output_names)
                yield peer_name, f'the {route.workflow} workflow has no output "{name}"; {suggestion}'


@cache
def _create_config_type(workflow_names: tuple[str, ...]) -> type[Config]:
    workflows = map(get_workflow, workflow_names)
    members = tuple(Annotated[item.route_type, _WorkflowSchema(item), Tag(item.name)] for item in workflows)
    route_union: Any = Annotated[Union[members], Discriminator(_get_workflow_name)]  # noqa: UP007

    class NodeConfigFile(Config, title="Config"):
        """The configuration of a regfuse node."""

        routes: Annotated[tuple[route_union, ...], Field(min_length=1)]

        @override
        def iter_problems(self) -> Iterator[ConfigProblem]:
            yield from super().iter_problems()
            for index, route in enumerate(self.routes):
                for peer_name, message in _iter_output_problems(route):
                    yield ("routes", index, "send", peer_name), message

    return NodeConfigFile


def get_config_type() -> type[Config]:
    """Return the config model whose routes are a union over the registered workflows."""
    return _create_config_type(tuple(_workflows))


def load_node_config(path: Path) -> Config:
    """Load and check a config file. Raises `ConfigError`."""
    return load_config(path, get_config_type())


def validate_config(values: Mapping[str, Any], directory: Path | None = None) -> Config:
    """Create a config from `values`, whose relative paths start at `directory`."""
    return get_config_type().model_validate(values, context={"directory": directory})


def validate_route(values: Mapping[str, Any]) -> Route:
    """Create a route of the workflow that `values` names."""
    return get_workflow(_get_workflow_name(values)).route_type.model_validate(values)


def create_default_routes(patient_series: Sequence[SeriesRecord]) -> list[Route]:
    """Return the routes that `regfuse run` uses for one patient's series without a config."""
    routes = (workflow.create_default_route(patient_series) for workflow in _workflows.values())
    return [route for route in routes if route]


def _type_metrics(record: QualityRecord) -> QualityRecord:
    if record.metrics is not None:
        record.metrics = get_workflow(record.workflow_name).metrics_type.model_validate(record.metrics)
    return record


def parse_quality_record(text: str) -> QualityRecord:
    """Parse the JSON of a record, with the metrics type of its workflow."""
    return _type_metrics(QualityRecord.model_validate_json(text))


def load_quality_record(directory: Path) -> QualityRecord:
    """Read the record of the case in `directory`, with the metrics type of its workflow."""
    return _type_metrics(read_quality_record(directory))
