"""What the writers of a case's outputs share, and running them."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pydicom import uid

from daemon.config.routes import Role
from daemon.domain.job import REPORT_INSTANCE_FILE
from daemon.workflows.series_metadata import SeriesMetadataFactory
from dicom_io.readers.series import ImageSeries
from dicom_io.writers.datasets import generate_uid
from dicom_io.writers.files import InstanceFile
from dicom_io.writers.registrations import write_rigid_registration
from pipeline.core.kernels import run_concurrently
from pipeline.core.transforms import RigidTransform, Transform


class OutputContext:
    """The argument of each `OutputSpec.writer`.

    `transform` is the stage that is sent, and `rigid` is the rigid stage, which every rigid output uses. Both map from
    fixed to moving. `rigid` can differ from the rigid component of a displacement field.
    """

    def __init__(
        self,
        series: Mapping[Role, ImageSeries],
        transform: Transform,
        rigid: RigidTransform,
        metadata: SeriesMetadataFactory,
    ) -> None:
        self.fixed = series[Role.FIXED]
        self.moving = series[Role.MOVING]
        self.transform = transform
        self.rigid = rigid
        self.substitutes: dict[str, str] = {}  # as `JobResult.substitutes`
        self.metadata = metadata
        self.job = metadata.job
        self.record = metadata.record
        self.directory = self.job.output_directory
        self.shares_frame_of_reference = (
            self.fixed.header.frame_of_reference_uid == self.moving.header.frame_of_reference_uid
        )
        self._locks: dict[str, threading.Lock] = {}
        self._values: dict[str, Any] = {}

    def compute_once[T](self, key: str, compute_value: Callable[[], T]) -> T:
        """Return the value for `key`, which the first caller computes while other threads wait."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._values:
                self._values[key] = compute_value()
            return self._values[key]

    def write_output(self, name: str) -> list[InstanceFile]:
        """Write an output unless that is done. A writer calls this for an output that it references."""
        spec = next(spec for spec in self.metadata.workflow.outputs if spec.name == name)
        return self.compute_once(name, lambda: spec.writer(self))

    def write_substitute(self, name: str, substitute_name: str) -> list[InstanceFile]:
        """Write the output `substitute_name`, and record that its files replace those of the output `name`."""
        files = self.write_output(substitute_name)
        if files:
            self.substitutes[name] = substitute_name
        return files

    def write_outputs(self, names: Sequence[str]) -> dict[str, list[InstanceFile]]:
        """Write the outputs in two threads, and return their files in the order of `names`."""
        if self.shares_frame_of_reference:
            self.record.notes.append("the series share a Frame of Reference, so no registration object can relate them")
        pending_names = deque(names)

        def write_pending_outputs() -> None:
            while True:
                try:
                    name = pending_names.popleft()
                except IndexError:
                    return
                self.write_output(name)

        run_concurrently(write_pending_outputs, write_pending_outputs)
        return {name: self.write_output(name) for name in names}

    def write_rigid_registration(self) -> list[InstanceFile]:
        """Write the Spatial Registration object of the output `rigid_registration`."""
        if self.shares_frame_of_reference:
            return []
        metadata = self.metadata.create_metadata("rigid_registration")
        path = self.directory / "rigid_registration.dcm"
        return [write_rigid_registration(self.rigid, self.fixed, self.moving, metadata, path)]

    def reserve_report(self) -> list[InstanceFile]:
        """Assign the UIDs of the report, which is written after the other outputs are queued."""
        uids = (generate_uid(self.job.uid_root), generate_uid(self.job.uid_root))
        self.record.report_uids = uids
        return [InstanceFile(self.directory / REPORT_INSTANCE_FILE, uid.EncapsulatedPDFStorage, *uids)]
