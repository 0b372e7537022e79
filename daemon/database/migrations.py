"""The database schema, as a sequence of migration steps."""

# The step at index n migrates a database from format n to n + 1. A released step is never edited.
# The statements of a step are split at semicolons.
MIGRATIONS = [
    """
    CREATE TABLE series (
        uid TEXT PRIMARY KEY, patient_key TEXT NOT NULL, tags TEXT NOT NULL, senders TEXT NOT NULL,
        revision TEXT NOT NULL, last_received REAL NOT NULL, usable INTEGER NOT NULL DEFAULT 1);
    CREATE INDEX series_by_patient ON series (patient_key);
    CREATE TABLE instances (
        sop_uid TEXT PRIMARY KEY, series_uid TEXT NOT NULL, digest TEXT NOT NULL, header TEXT NOT NULL);
    CREATE INDEX instances_by_series ON instances (series_uid);
    CREATE TABLE due (patient_key TEXT PRIMARY KEY, at REAL NOT NULL);
    CREATE INDEX due_by_time ON due (at);
    CREATE TABLE pairings (
        patient_key TEXT NOT NULL, route TEXT NOT NULL, fixed_uid TEXT NOT NULL, fixed_frame_uid TEXT NOT NULL,
        moving_uid TEXT NOT NULL, by_hand INTEGER NOT NULL, identity_confirmed INTEGER NOT NULL,
        UNIQUE (patient_key, route, fixed_uid, moving_uid, by_hand) ON CONFLICT REPLACE);
    CREATE TABLE cases (
        id INTEGER PRIMARY KEY AUTOINCREMENT, patient_key TEXT NOT NULL, route TEXT NOT NULL, slot TEXT NOT NULL,
        state TEXT NOT NULL, reason TEXT NOT NULL, inputs TEXT NOT NULL, parent INTEGER,
        version INTEGER NOT NULL DEFAULT 1, outcome TEXT, release TEXT, attempts INTEGER NOT NULL DEFAULT 0,
        folder TEXT, figures TEXT, cleaned INTEGER NOT NULL DEFAULT 0, created REAL NOT NULL, updated REAL NOT NULL);
    CREATE INDEX cases_by_patient ON cases (patient_key);
    CREATE INDEX cases_by_state ON cases (state, cleaned);
    CREATE INDEX cases_by_slot ON cases (slot);
    CREATE TABLE deliveries (
        id INTEGER PRIMARY KEY, case_id INTEGER NOT NULL, destination TEXT NOT NULL, output TEXT NOT NULL,
        path TEXT NOT NULL, sop_class TEXT NOT NULL, sop_uid TEXT NOT NULL, series_uid TEXT NOT NULL,
        state TEXT NOT NULL DEFAULT 'pending', detail TEXT NOT NULL DEFAULT '',
        attempts INTEGER NOT NULL DEFAULT 0, transaction_uid TEXT);
    CREATE INDEX deliveries_by_case ON deliveries (case_id, destination);
    CREATE INDEX deliveries_by_series ON deliveries (series_uid, output);
    CREATE TABLE shipments (
        case_id INTEGER NOT NULL, destination TEXT NOT NULL, next_try REAL NOT NULL DEFAULT 0,
        failures INTEGER NOT NULL DEFAULT 0, since REAL NOT NULL, alerted INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (case_id, destination));
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, actor TEXT NOT NULL, event TEXT NOT NULL, case_id INTEGER,
        detail TEXT NOT NULL, to_post INTEGER NOT NULL);
    CREATE INDEX audit_by_case ON audit (case_id);
    CREATE INDEX audit_to_post ON audit (to_post) WHERE to_post;
    """,
    """
    ALTER TABLE cases ADD COLUMN report TEXT;
    ALTER TABLE cases ADD COLUMN reviewed_folder TEXT;
    CREATE INDEX cases_without_report ON cases (id) WHERE report = 'due';
    ALTER TABLE series ADD COLUMN unused_because TEXT;
    CREATE TABLE patients (key TEXT PRIMARY KEY, id TEXT NOT NULL, name TEXT NOT NULL, searchable TEXT NOT NULL);
    INSERT OR IGNORE INTO patients SELECT patient_key, id, name, lower(replace(name, '^', ' ')) FROM (
        SELECT patient_key, coalesce(json_extract(tags, '$.PatientID'), '') AS id,
               coalesce(json_extract(tags, '$.PatientName'), '') AS name FROM series);
    CREATE TABLE users (name TEXT PRIMARY KEY, password_hash TEXT, token_hash TEXT UNIQUE);
    CREATE TABLE commissionings (route TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
    """
    ALTER TABLE deliveries ADD COLUMN checksum TEXT;
    CREATE TABLE directories (name TEXT PRIMARY KEY, series_uid TEXT, case_id INTEGER, registered REAL NOT NULL);
    ALTER TABLE cases ADD COLUMN release_note TEXT NOT NULL DEFAULT '';
    UPDATE cases SET release_note = coalesce((
        SELECT detail FROM audit WHERE case_id = cases.id AND event = 'queued' AND detail LIKE 'released by %'
        ORDER BY id DESC LIMIT 1), '') WHERE release NOTNULL AND patient_key != '';
    ALTER TABLE cases ADD COLUMN cleaned_at REAL NOT NULL DEFAULT 0;
    UPDATE cases SET cleaned_at = strftime('%s', 'now') WHERE cleaned;
    ALTER TABLE series ADD COLUMN released_revision TEXT;
    ALTER TABLE series ADD COLUMN has_other_patient_id INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE series ADD COLUMN has_conflict INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE pairings ADD COLUMN revoked INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE pairings ADD COLUMN known_series TEXT NOT NULL DEFAULT '{}';
    UPDATE pairings SET known_series = (
        SELECT json_group_object(uid, (SELECT count(*) FROM instances WHERE series_uid = series.uid))
        FROM series WHERE patient_key = pairings.patient_key) WHERE by_hand;
    UPDATE pairings SET revoked = 1 WHERE (
        SELECT state FROM cases WHERE patient_key = pairings.patient_key AND route = pairings.route AND parent ISNULL
        AND json_extract(inputs, '$.series.fixed') = fixed_uid AND json_extract(inputs, '$.series.moving') = moving_uid
        ORDER BY state IN ('discarded', 'withdrawn', 'superseded', 'expired'), id DESC LIMIT 1
    ) IN ('discarded', 'withdrawn');
    CREATE TABLE transfers (
        id INTEGER PRIMARY KEY AUTOINCREMENT, transfer_id TEXT NOT NULL, series_uid TEXT NOT NULL,
        first_received REAL NOT NULL, last_received REAL NOT NULL, problem TEXT NOT NULL,
        is_interleaved INTEGER NOT NULL DEFAULT 0, UNIQUE (transfer_id, series_uid));
    CREATE INDEX transfers_by_series ON transfers (series_uid);
    CREATE TABLE refused_instances (
        series_uid TEXT NOT NULL, sop_uid TEXT NOT NULL, last_received REAL NOT NULL,
        PRIMARY KEY (series_uid, sop_uid));
    CREATE TABLE config_names (
        kind TEXT NOT NULL, name TEXT NOT NULL, signature TEXT NOT NULL, PRIMARY KEY (kind, name));
    ALTER TABLE deliveries ADD COLUMN commitment_requested REAL;
    ALTER TABLE deliveries ADD COLUMN commitment_failures INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE commitment_transactions (id INTEGER PRIMARY KEY, uid TEXT NOT NULL UNIQUE, case_id INTEGER NOT NULL);
    CREATE INDEX commitment_transactions_by_case ON commitment_transactions (case_id);
    INSERT OR IGNORE INTO commitment_transactions (uid, case_id)
        SELECT transaction_uid, case_id FROM deliveries WHERE state = 'uncommitted' AND transaction_uid NOTNULL;
    """,
]
