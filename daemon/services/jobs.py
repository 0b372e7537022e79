"""Creation of the job for a stored case."""

from typing import Any

from daemon.config.routes import Role
from daemon.database.node_database import NodeDatabase
from daemon.domain.candidate import CaseCandidate
from daemon.domain.case import Case
from daemon.domain.job import FollowUpJob, Job, NewJob, ParentResult, Release, ReleaseJob
from daemon.services.context import NodeContext


def restore_candidate(context: NodeContext, case: Case) -> CaseCandidate | None:
    """Rebuild the candidate of `case`. Return None if its route is gone, or a series is gone or has changed."""
    route = context.config.get_route(case.route_name)
    if route is None:
        return None
    inputs = case.inputs
    series_by_uid = {series.uid: series for series in context.database.series.list_by_patient(case.patient_key)}
    for series_uid, fingerprint in inputs.series_fingerprints.items():
        if series_uid not in series_by_uid or series_by_uid[series_uid].fingerprint != fingerprint:
            return None
    instances_by_digest = {
        instance.digest: instance for series in series_by_uid.values() for instance in series.instances
    }
    attachments = {
        role: tuple(instances_by_digest[digest] for digest in digests if digest in instances_by_digest)
        for role, digests in inputs.attachment_digests.items()
    }
    return CaseCandidate(
        route,
        fixed=series_by_uid[inputs.series_uids[Role.FIXED]],
        moving=series_by_uid[inputs.series_uids[Role.MOVING]],
        attachments=attachments,
        notes=inputs.notes,
    )


def _create_release(database: NodeDatabase, case: Case) -> Release | None:
    if case.release_scope is None:
        return None
    reviewed_name = case.reviewed_directory_name
    reviewed_directory = database.results_directory / reviewed_name if reviewed_name else None
    return Release(scope=case.release_scope, note=case.release_note, reviewed_directory=reviewed_directory)


def _create_parent_result(database: NodeDatabase, case: Case, parent_id: int) -> ParentResult:
    """Locate the parent's result. A follow-up from before database format 3 maps all its attachments."""
    directory = database.results_directory / str(database.cases.get_case(parent_id).directory_name)
    attached_roles = (role for role, digests in case.inputs.attachment_digests.items() if digests)
    return ParentResult(directory=directory, changed_roles=frozenset(case.inputs.changed_roles or attached_roles))


def create_job(context: NodeContext, case: Case, candidate: CaseCandidate, directory_name: str, version: int) -> Job:
    """Create the job that computes `case` into the result directory `directory_name`."""
    database = context.database
    patient_cases = database.cases.list_by_patient(case.patient_key)
    output_directory = database.results_directory / directory_name
    mapped_roi_signatures = tuple(
        tuple(signature)
        for patient_case in patient_cases
        for signature in database.cases.get_quality_record(patient_case.id).mapped_roi_signatures
    )
    fields: dict[str, Any] = {
        "version": version,
        "uid_root": context.config.node.uid_root,
        "requires_review": candidate.route.requires_review,
        "commissioning_record": database.commissionings.get_record(case.route_name),
        "mapped_roi_signatures": mapped_roi_signatures,
    }
    release = _create_release(database, case)
    if case.parent_id is not None:
        parent = _create_parent_result(database, case, case.parent_id)
        return FollowUpJob.from_candidate(candidate, output_directory, parent=parent, release=release, **fields)
    if release is not None:
        return ReleaseJob.from_candidate(candidate, output_directory, release=release, **fields)
    return NewJob.from_candidate(candidate, output_directory, **fields)
