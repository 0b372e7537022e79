"""Random sequences of arrivals, faults, decisions and config edits, against the real database and scheduler.

LIFECYCLE_STEPS sets the minimum number of steps, and LIFECYCLE_SEED the seed.
"""

import os
import shutil
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from daemon.cases.action_rules import RELEASE_SCOPES, CaseAction, find_obstacle, get_available_actions
from daemon.cases.renames import redirect_cases
from daemon.database.config_names import NameKind
from daemon.database.match_queue import MATCH_INTERVAL_SECONDS
from daemon.domain.enums import TERMINAL_STATES, CaseState, DeliveryState
from daemon.domain.errors import InvalidActionError
from daemon.domain.job import FollowUpJob
from daemon.services import scheduler, storage_scp
from daemon.services.retention import apply_retention_policy
from tests.support.lifecycle_model import (
    CONTOUR_NAMES,
    IMAGE_NAMES,
    SLICE_COUNT,
    ManualExecutor,
    SimulatedNode,
    create_patient_instances,
)
from tests.support.scheduler_harness import SECONDS_PER_DAY, USER, FakeAssociation

STEPS_PER_EXAMPLE = 40
MAX_SETTLING_ROUNDS = 100
RETENTION_SECONDS = 30 * SECONDS_PER_DAY
# All but the last slice are a volume without gaps.
PARTS = {"all": slice(None), "start": slice(SLICE_COUNT - 1), "end": slice(SLICE_COUNT - 1, None)}
progress_values = st.sampled_from(["settle", "none", "start", "passed", "held", "crash"])
choice_indices = st.integers(0, 7)


def raise_error(error):
    raise error


class LifecycleMachine(RuleBasedStateMachine):
    """Keeps its own record of what was sent and decided, and compares the node's behavior with it."""

    def __init__(self, directory, instances, faults, step_counts):
        super().__init__()
        self.directory = directory
        self.instances = instances
        self.faults = faults
        self.step_counts = step_counts
        faults["pending_tasks"].clear()
        self.node = SimulatedNode(directory)
        self.database = self.node.database
        self.names = count()
        self.series_uids = {name: items[0].header.series_instance_uid for name, items in instances[0].items()}
        self.acknowledged = {}  # by SOPInstanceUID: the instance
        self.arrival_times = {}  # by series UID
        self.open_associations = []  # each with the UID of its series
        self.unclean_uids = set()  # series to which an association without a clean end has added
        self.released_counts = {}  # by series UID: the instance count at the last release
        self.is_identity_confirmed = False
        self.decision_time = 0.0  # of the last action of a user
        self.deliveries = {}  # by inputs: the output directory, and the start time of its case

    def teardown(self):
        self.step_counts.update(f"cases {case.state}" for case in self.list_cases())
        self.node.close()
        shutil.rmtree(self.directory)

    def list_cases(self):
        return self.database.cases.search_cases(1000)[::-1]

    def get_destination(self):
        return next(iter(self.node.config.routes[0].send))

    def count_instances(self, series_uid):
        return sum(instance.header.series_instance_uid == series_uid for instance in self.acknowledged.values())

    def poll_scheduler(self):
        self.node.scheduler.poll_once()
        while self.database.match_queue.list_due_patients(self.node.now):
            self.node.scheduler.poll_once()

    def receive_instances(self, instances):
        association = FakeAssociation()
        for instance in instances:
            if self.node.receive_content(association, instance.content, instance.header):
                self.acknowledged[instance.header.sop_instance_uid] = instance
                self.arrival_times[instance.header.series_instance_uid] = self.node.now
        return association

    def end_association(self, association, series_uid, is_aborted):
        self.node.close_association(association, is_aborted=is_aborted)
        if not is_aborted:
            self.unclean_uids.discard(series_uid)

    def continue_node(self, progress):
        """Let the node work after an event, so that later events meet cases in every state."""
        if progress == "settle":
            self.run_until_settled()
        elif progress != "none":
            self.advance_time(31)
            if progress != "start":
                self.finish_tasks(progress)

    @initialize(
        names=st.sampled_from([("ct", "old_mr"), ("ct", "old_mr"), ("ct", "new_mr", "tied_mr"), ("ct",), ()]),
        progress=progress_values,
    )
    def send_first_series(self, names, progress):
        for name in names:
            self.send_images(name, "all", "release", 0, "none")
        self.continue_node(progress)

    @rule(
        name=st.sampled_from(IMAGE_NAMES),
        part=st.sampled_from(["all", "all", *PARTS]),
        ending=st.sampled_from(["release", "release", "release", "abort", "refuse", "open"]),
        patient_index=st.sampled_from([0] * 15 + [1]),
        progress=progress_values,
    )
    def send_images(self, name, part, ending, patient_index, progress):
        series_uid = self.series_uids[name]
        previous_count = self.count_instances(series_uid)
        self.faults["is_disk_full"] = ending == "refuse"
        association = self.receive_instances(self.instances[patient_index][name][PARTS[part]])
        self.faults["is_disk_full"] = False
        if self.count_instances(series_uid) > previous_count:
            self.unclean_uids.add(series_uid)
        if ending == "open":
            self.open_associations.append((association, series_uid))
        else:
            self.end_association(association, series_uid if ending != "refuse" else None, ending == "abort")
        self.continue_node(progress)

    @rule(name=st.sampled_from(CONTOUR_NAMES), progress=progress_values)
    def send_contours(self, name, progress):
        self.node.close_association(self.receive_instances(self.instances[0][name]))
        self.continue_node(progress)

    @rule(is_aborted=st.booleans())
    def close_associations(self, is_aborted):
        while self.open_associations:
            self.end_association(*self.open_associations.pop(), is_aborted)

    @rule(seconds=st.sampled_from([0, 3, 31, 31, 31, 2 * SECONDS_PER_DAY, 31 * SECONDS_PER_DAY]))
    def advance_time(self, seconds):
        self.node.now += seconds
        self.poll_scheduler()

    @rule(outcome=st.sampled_from(["passed", "passed", "held", "crash"]))
    def finish_tasks(self, outcome):
        self.node.worker_outcome = outcome
        while self.faults["pending_tasks"]:
            self.faults["pending_tasks"].pop()()
        self.poll_scheduler()

    def check_inputs_are_valid(self, job):
        patients = set()
        for series_input in job.inputs.values():
            series_uid = series_input.instances[0].header.series_instance_uid
            instance_count = len(series_input.instances)
            assert instance_count == self.count_instances(series_uid)
            is_contoured = any(series_uid in item.header.referenced_instances for item in self.acknowledged.values())
            if instance_count < SLICE_COUNT if is_contoured else series_uid in self.unclean_uids:
                assert self.released_counts.get(series_uid) == instance_count
            patients |= {instance.header.patient for instance in series_input.instances}
        assert len(patients) == 1 or self.is_identity_confirmed

    def check_result_is_new(self, job, case):
        """The same inputs go out under new UIDs only after a user has acted or a peer has sent something."""
        inputs = (case.inputs.fingerprint, *case.inputs.attachment_digests.items())
        directory, start_time = self.deliveries.setdefault(inputs, (job.output_directory, case.created_time))
        if directory != job.output_directory:
            assert max(self.decision_time, *self.arrival_times.values()) > min(start_time, case.created_time)
            self.deliveries[inputs] = (job.output_directory, case.created_time)

    @rule(state=st.sampled_from([DeliveryState.SENT] * 3 + [DeliveryState.REFUSED]), size=st.sampled_from([None, 1]))
    def deliver_results(self, state, size):
        self.node.now += 3  # the longest delay between an arrival and its match
        self.poll_scheduler()
        destination = self.get_destination()
        send_job = self.database.outbox.get_next_send_job(destination)
        if send_job is None:
            return
        case = self.database.cases.get_case(send_job.case_id)
        assert case.state == CaseState.SENDING
        assert self.database.cases.get_case(case.parent_id or case.id).state in ("sending", "done", "failed")
        for delivery in send_job.deliveries:
            job = self.node.jobs_by_uid[delivery.sop_instance_uid]
            assert self.database.outbox.read_file(delivery) == b""
            assert self.node.verdicts[job.output_directory] == "passed"
            self.check_inputs_are_valid(job)
            self.check_result_is_new(job, case)
        self.step_counts["follow-ups sent" if isinstance(job, FollowUpJob) else "cases sent"] += 1
        self.node.deliver_next_job(state, size, destination)

    def execute_action(self, case, action):
        actions = self.node.actions
        if action in RELEASE_SCOPES:
            actions.release_case(case.id, RELEASE_SCOPES[action], confirm_identity=True)
            self.is_identity_confirmed |= "identity conflict" in case.reason
            self.released_counts |= {uid: self.count_instances(uid) for uid in case.inputs.incomplete_uids}
        else:
            getattr(actions, f"{action}_case")(case.id)
            self.redirect_stranded_cases()

    @rule(case_index=choice_indices, action_index=choice_indices, progress=progress_values)
    def take_offered_action(self, case_index, action_index, progress):
        cases = self.list_cases()
        if not cases:
            return
        case = cases[-1 - case_index % len(cases)]
        offered_actions = [action for action in get_available_actions(self.database, case) if action != "pair"]
        if offered_actions:
            self.execute_action(case, offered_actions[action_index % len(offered_actions)])
            self.decision_time = self.node.now
            self.continue_node(progress)

    @rule(case_index=choice_indices, action=st.sampled_from([action for action in CaseAction if action != "pair"]))
    def attempt_action(self, case_index, action):
        cases = self.list_cases()
        if not cases:
            return
        case = cases[-1 - case_index % len(cases)]
        if find_obstacle(self.database, case, action) is None:
            self.execute_action(case, action)
            self.decision_time = self.node.now
            return
        with pytest.raises(InvalidActionError):
            self.execute_action(case, action)
        assert self.list_cases() == cases

    @rule(fixed=st.sampled_from(["ct", "replan_ct"]), moving=st.sampled_from(IMAGE_NAMES[1:4]), confirm=st.booleans())
    def pair_series(self, fixed, moving, confirm):
        with suppress(InvalidActionError):
            self.node.actions.pair_series(
                self.series_uids[fixed], self.series_uids[moving], None, confirm_identity=confirm
            )
            self.is_identity_confirmed |= confirm
            self.decision_time = self.node.now

    @rule(edit=st.sampled_from(["route", "destination", "address"]))
    def edit_config(self, edit):
        values = self.node.config_values
        (route,) = values["routes"]
        number = next(self.names)
        old_name = self.get_destination()
        new_name = f"name-{number}"
        if edit == "route":
            route["name"] = new_name
        else:
            values["peers"][new_name] = values["peers"].pop(old_name)
            route["send"][new_name] = route["send"].pop(old_name)
        if edit == "address":
            values["peers"][new_name]["port"] = 1000 + number
        self.node.reload_config()
        assert self.redirect_stranded_cases() == 0 or edit == "address"

    def redirect_stranded_cases(self):
        """Follow the alert that each removed destination with open deliveries must have. Return their number."""
        destination = self.get_destination()
        stranded_names = self.database.config_names.list_open_case_ids(NameKind.PEER).keys() - {destination}
        for name in stranded_names:
            assert any(f"redirect peer {name} " in entry.detail for entry in self.database.audit.list_entries(limit=9))
            redirect_cases(self.database, self.node.config, NameKind.PEER, (name, destination), USER)
        return len(stranded_names)

    @rule()
    def kill_and_restart(self):
        self.faults["pending_tasks"].clear()
        self.open_associations.clear()
        self.node.restart_scheduler()

    def forget_deleted_series(self):
        """Return the arrival times of the series that the node has deleted."""
        deleted_times = {
            series_uid: self.arrival_times.pop(series_uid)
            for series_uid in list(self.arrival_times)
            if self.database.series.find_patient_key(series_uid) is None
        }
        self.unclean_uids -= deleted_times.keys()
        self.acknowledged = {
            uid: item for uid, item in self.acknowledged.items() if item.header.series_instance_uid not in deleted_times
        }
        return deleted_times

    @rule()
    def apply_retention(self):
        needed_uids = {
            series_uid
            for case in self.list_cases()
            if case.state not in TERMINAL_STATES
            for series_uid in (*case.inputs.series_fingerprints, *case.inputs.attachment_series_uids)
        }
        apply_retention_policy(self.database, self.node.config)
        for series_uid, arrival_time in self.forget_deleted_series().items():
            assert series_uid not in needed_uids
            assert self.node.now - arrival_time > RETENTION_SECONDS - 1

    @rule(patient_key=st.sampled_from(["p2"] * 3 + ["p1"]))
    def purge_patient(self, patient_key):
        with suppress(InvalidActionError):
            self.node.purge_patient(patient_key)
            self.decision_time = self.node.now
        assert self.database.series.list_series_uids(patient_key) == []
        self.forget_deleted_series()

    def check_newest_inputs_are_delivered(self, cases):
        """Unless a user or a fault has intervened, the last version of a case has the contours that are stored now."""
        contours = self.database.series.find_instance(self.instances[0]["mr_contours_a"][0].header.sop_instance_uid)
        for parent in cases:
            family = [case for case in cases if parent.id in (case.id, case.parent_id) and case.state != "superseded"]
            if parent.parent_id or any(case.state != "done" or case.files_deleted for case in family) or not family:
                continue
            assert [case.version for case in family] == sorted({case.version for case in family})
            is_on_moving = parent.inputs.series_uids["moving"] == self.series_uids["old_mr"]
            if contours and is_on_moving and parent.patient_key == "p1" and not family[-1].inputs.notes:
                assert family[-1].inputs.attachment_digests["moving"] == (contours.digest,)

    def check_newest_mr_is_considered(self, cases):
        """An MR that came after the last decision is in a case with the CT, and no older MR has a later version."""
        ct_uid = self.series_uids["ct"]
        mr_uid = self.series_uids["new_mr"]
        is_stored = {self.database.series.find_patient_key(uid) for uid in (ct_uid, mr_uid)} == {"p1"}
        is_complete = self.count_instances(ct_uid) == self.count_instances(mr_uid) == SLICE_COUNT
        if not (is_stored and is_complete) or self.decision_time or self.count_instances(self.series_uids["tied_mr"]):
            return
        ct_cases = [case for case in cases if case.parent_id is None and ct_uid in case.inputs.series_fingerprints]
        if not any(case.files_deleted or case.state == "expired" for case in ct_cases):
            assert ct_cases[-1].inputs.series_uids["moving"] == mr_uid

    @rule()
    def run_until_settled(self):
        self.close_associations(is_aborted=False)
        self.advance_time(31)
        for _ in range(MAX_SETTLING_ROUNDS):
            if not (self.faults["pending_tasks"] or self.database.outbox.list_destinations()):
                break
            self.finish_tasks("passed")
            self.deliver_results(DeliveryState.SENT, None)
        cases = self.list_cases()
        assert not {case.state for case in cases} & {"queued", "running", "sending"}
        explained_uids = {series.uid for series in self.database.series.list_unused(100)}
        for case in cases:
            explained_uids.update(case.inputs.series_fingerprints, case.inputs.attachment_series_uids)
        assert self.arrival_times.keys() <= explained_uids
        self.check_newest_inputs_are_delivered(cases)
        self.check_newest_mr_is_considered(cases)

    @invariant()
    def check_acknowledged_instances_are_stored(self):
        self.step_counts["steps"] += 1
        rows = self.database.connection.execute("SELECT sop_uid, series_uid, digest FROM instances")
        assert {row["sop_uid"] for row in rows} == self.acknowledged.keys()
        series_uids = {row["series_uid"] for row in rows}
        contents = {
            path.read_bytes()
            for series_uid in series_uids
            for path in self.database.directories.get_series_directory(series_uid).iterdir()
        }
        assert all(instance.content in contents for instance in self.acknowledged.values())

    @invariant()
    def check_cases_can_continue(self):
        versions = Counter()
        for case in self.list_cases():
            # A release is refused between the arrival of an image and its match.
            is_match_due = self.database.match_queue.is_due_by(case.patient_key, self.node.now + MATCH_INTERVAL_SECONDS)
            if case.state in (CaseState.HELD, CaseState.FAILED) and not is_match_due:
                assert get_available_actions(self.database, case).keys() - {"discard", "withdraw"}
            if case.outcome:
                versions[case.key, case.version] += 1
        assert max(versions.values(), default=1) == 1


@pytest.mark.integration
def test_no_sequence_of_events_breaks_an_invariant(tmp_path, monkeypatch):
    faults = {"pending_tasks": [], "is_disk_full": False}
    monkeypatch.setattr(scheduler, "ThreadPoolExecutor", lambda *_: ManualExecutor(faults["pending_tasks"]))
    monkeypatch.setattr(scheduler, "format_exception_location", raise_error)
    monkeypatch.setattr(storage_scp, "get_disk_reserve_problem", lambda *_: faults["is_disk_full"] and "disk full")
    instances = create_patient_instances(tmp_path / "series")
    step_counts = Counter()
    min_step_count = int(os.environ.get("LIFECYCLE_STEPS", "1200"))
    test_settings = settings(
        max_examples=min(min_step_count // STEPS_PER_EXAMPLE, 100),
        stateful_step_count=STEPS_PER_EXAMPLE,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    first_seed = int(os.environ.get("LIFECYCLE_SEED", "0"))
    for seed_value in count(first_seed):

        @seed(seed_value)
        def create_machine():
            return LifecycleMachine(tmp_path / "node", instances, faults, step_counts)

        run_state_machine_as_test(create_machine, settings=test_settings)
        if step_counts["steps"] >= min_step_count:
            break
    print(dict(step_counts))
    assert step_counts["cases sent"] > 0
    assert step_counts["follow-ups sent"] > 0
