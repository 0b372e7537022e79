"""The steps of a case, which are the same for every workflow: register, check, write, and then report."""

from collections.abc import Mapping

from pydicom import uid

from daemon.config.routes import Role
from daemon.domain.job import REPORT_FILE, REPORT_INSTANCE_FILE, REPORT_OUTPUT, FollowUpJob, Job, JobResult
from daemon.domain.quality_record import read_quality_record
from daemon.reporting.view_files import save_view
from daemon.workflows.protocol import AnyWorkflow, PreparedSeries
from daemon.workflows.release_policy import Decision
from daemon.workflows.result_builder import ResultBuilder
from daemon.workflows.series_metadata import SeriesMetadataFactory
from dicom_io.writers.documents import write_encapsulated_pdf
from dicom_io.writers.files import InstanceFile
from pipeline.core.stage import Stage
from pipeline.quality.checks import Verdict, evaluate_checks
from pipeline.registration.errors import NoOverlapError


def _select_outputs(workflow: AnyWorkflow, job: Job) -> list[str]:
    """Return the outputs of the route or, for a follow-up, the report and those whose attachments changed."""
    names = workflow.get_output_names(job.route)
    if not isinstance(job, FollowUpJob):
        return list(names)
    changed_names = {spec.name for spec in workflow.outputs if spec.dependencies & job.parent.changed_roles}
    return [name for name in names if name in changed_names or name == REPORT_OUTPUT]


def process_case(workflow: AnyWorkflow, prepared: Mapping[Role, PreparedSeries], job: Job) -> JobResult:
    """Register, check, and write the outputs unless the case is held."""
    series = {role: item.series for role, item in prepared.items()}
    builder = ResultBuilder(workflow, series, job)
    try:
        registration = workflow.register_series(prepared, builder)
    except NoOverlapError as error:
        reason = f"no registration was found: {error}"
        return builder.finish_result(Decision(verdict=Verdict.HELD, reason=reason, gate_verdict=Verdict.HELD), {}, {})
    transforms = registration.transforms
    gate = evaluate_checks(workflow.checks, registration.metrics, job.route.gate)
    decision = builder.apply_release_policy(gate, Stage.DEFORMABLE if Stage.DEFORMABLE in transforms else Stage.RIGID)
    builder.save_registration(registration, decision.stage)
    if decision.verdict is Verdict.HELD:
        builder.record.pending_stage = decision.stage
        return builder.finish_result(decision, {}, {})
    with builder.track_step("writing"):
        builder.record.outcome = decision.stage
        metadata = SeriesMetadataFactory(workflow, job, builder.record)
        rigid = transforms[Stage.RIGID].rigid
        context = registration.create_output_context(series, transforms[decision.stage], rigid, metadata)
        files = context.write_outputs(_select_outputs(workflow, job))
    return builder.finish_result(decision, files, context.substitutes)


def write_report(workflow: AnyWorkflow, prepared: Mapping[Role, PreparedSeries], job: Job, keep_view: bool) -> None:
    """Write the report of a processed case and, with `keep_view`, the files that the console's viewer reads."""
    from daemon.reporting.pdf_page import write_pdf  # matplotlib, which the other outputs must not wait for
    from daemon.reporting.report import create_report_pages

    directory = job.output_directory
    record = read_quality_record(directory)
    fixed = prepared[Role.FIXED].series
    view = None
    metric_rows = []
    if record.has_registration:
        view = workflow.create_view(prepared, job)
        metric_rows = list(workflow.iter_metric_rows(workflow.metrics_type.model_validate(record.metrics)))
        if keep_view:
            save_view(view, directory)
    pages = create_report_pages(record, workflow.checks, metric_rows, fixed.header.patient, view)
    pdf = write_pdf(pages, directory / REPORT_FILE)
    if record.report_uids:
        reserved = InstanceFile(directory / REPORT_INSTANCE_FILE, uid.EncapsulatedPDFStorage, *record.report_uids)
        metadata = SeriesMetadataFactory(workflow, job, record).create_metadata(REPORT_OUTPUT)
        write_encapsulated_pdf(pdf, fixed, metadata, reserved)
