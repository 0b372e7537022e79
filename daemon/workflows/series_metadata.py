"""The series numbers, descriptions and provenance by which a planner tells the outputs apart."""

from dataclasses import dataclass

from daemon.config.routes import Role
from daemon.domain.job import Job
from daemon.domain.quality_record import QualityRecord
from daemon.workflows.protocol import AnyWorkflow
from dicom_io.readers.headers import SERIES_DESCRIPTION_SUFFIX, SOFTWARE_NAME
from dicom_io.readers.mr_classification import Weighting
from dicom_io.writers.series_metadata import SOFTWARE_VERSION, SeriesMetadata
from pipeline.core.stage import Stage

_BASE_SERIES_NUMBER = 8000
_MAX_DESCRIPTION_LENGTH = 64  # VR LO


@dataclass(frozen=True)
class SeriesMetadataFactory:
    """Creates the metadata of each output series of a case, whose `record` has its outcome."""

    workflow: AnyWorkflow
    job: Job
    record: QualityRecord

    def _compute_series_number(self, last_digits: int) -> int:
        weightings = [*Weighting]
        weighting_index = weightings.index(self.job.weighting) if self.job.weighting in weightings else len(weightings)
        return _BASE_SERIES_NUMBER + 1000 * self.job.version + 100 * weighting_index + last_digits

    def _format_description(self, words: list[str]) -> str:
        suffix = ""
        if self.job.version > 1:
            suffix += f" v{self.job.version}"
        if self.record.is_overridden:
            suffix += " RELEASED"
        suffix += f" {SERIES_DESCRIPTION_SUFFIX}"
        text = " ".join(words).encode("ascii", "replace").decode()
        return text[: _MAX_DESCRIPTION_LENGTH - len(suffix)].strip() + suffix

    def _format_provenance(self, is_deformed: bool) -> str:
        method = f"deformable ({self.record.method})" if is_deformed else "rigid"
        if self.record.model_name and (is_deformed or self.workflow.model_stage is Stage.RIGID):
            method += f", model {self.record.model_name},"
        fixed_uid = self.record.series[Role.FIXED].series_instance_uid
        moving_uid = self.record.series[Role.MOVING].series_instance_uid
        return f"{SOFTWARE_NAME} {SOFTWARE_VERSION}: {method} registration of series {moving_uid} to series {fixed_uid}"

    def create_metadata(self, output_name: str, variant_index: int = 0, detail: str = "") -> SeriesMetadata:
        """Create the metadata of an output. `variant_index` and `detail` distinguish several series of one output."""
        spec = next(spec for spec in self.workflow.outputs if spec.name == output_name)
        is_deformed = self.record.outcome is Stage.DEFORMABLE and not spec.is_rigid
        moving_label = self.job.inputs[Role.MOVING].label.replace(" series ", " S")
        words = ["DEFORMED" if is_deformed else "RIGID", spec.description, moving_label, detail]
        return SeriesMetadata(
            self._compute_series_number(spec.series_number + variant_index),
            self._format_description(words),
            self._format_provenance(is_deformed),
            self.job.uid_root,
            body_part=self.workflow.body_part,
        )
