"""The store's schema. A released step is never edited: a change is a new step at the end."""

FILE_NAME = "jobs.sqlite"

MIGRATIONS = [
    """
    CREATE TABLE credentials (
        id TEXT PRIMARY KEY,  -- the certificate's SHA-256
        identity TEXT NOT NULL,
        expires REAL NOT NULL,
        pem TEXT NOT NULL
    );
    CREATE INDEX credentials_by_identity ON credentials (identity, expires);

    -- The columns are the fields of a Job and of its parts; see jobmanager/model/columns.py.
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        contact TEXT NOT NULL,
        identity TEXT NOT NULL,
        account TEXT NOT NULL,
        service TEXT NOT NULL,
        adapter TEXT NOT NULL,
        home TEXT NOT NULL,
        folder TEXT NOT NULL,
        cache TEXT NOT NULL,
        accepted_at REAL NOT NULL,
        submission_id TEXT,
        stages_in INTEGER NOT NULL,
        stages_out INTEGER NOT NULL,
        streams_out INTEGER NOT NULL,
        needs_slot INTEGER NOT NULL,
        final_commit_seconds INTEGER NOT NULL,
        credential TEXT NOT NULL REFERENCES credentials,
        priority INTEGER NOT NULL,
        holds INTEGER NOT NULL,
        wants_suspension INTEGER NOT NULL,
        is_detached INTEGER NOT NULL,
        redirections INTEGER NOT NULL,
        amendments INTEGER NOT NULL,
        commit_by REAL,
        cleared_at REAL,
        discard INTEGER NOT NULL,
        revision INTEGER NOT NULL,
        state INTEGER NOT NULL,
        scheduler_id TEXT,
        exit_code INTEGER,
        stdout_size INTEGER NOT NULL,
        stderr_size INTEGER NOT NULL,
        amendments_applied INTEGER NOT NULL,
        files TEXT NOT NULL,
        ended_at REAL,
        failure_code INTEGER NOT NULL,
        reason TEXT NOT NULL,
        failed_kind TEXT NOT NULL,
        failed_source TEXT NOT NULL,
        failed_destination TEXT NOT NULL,
        UNIQUE (submission_id, identity)
    );
    CREATE INDEX jobs_by_credential ON jobs (credential);
    CREATE INDEX jobs_by_end ON jobs (ended_at);

    -- Apart from the jobs, so that a step does not rewrite a megabyte of request.
    CREATE TABLE requests (
        job INTEGER PRIMARY KEY REFERENCES jobs ON DELETE CASCADE,
        rsl BLOB NOT NULL,  -- evaluated, so it has no variables
        redirection BLOB NOT NULL DEFAULT x''  -- the same, for later changes to its streams
    );

    CREATE TABLE history (
        job INTEGER REFERENCES jobs ON DELETE CASCADE,
        step INTEGER,
        state INTEGER NOT NULL,
        time REAL NOT NULL,
        is_news INTEGER NOT NULL,  -- whether it is worth a callback
        PRIMARY KEY (job, step)
    ) WITHOUT ROWID;

    CREATE TABLE callbacks (
        job INTEGER REFERENCES jobs ON DELETE CASCADE,
        url TEXT,
        mask INTEGER NOT NULL,
        step INTEGER NOT NULL,  -- the last step of the history that has been dealt with
        PRIMARY KEY (job, url)
    ) WITHOUT ROWID;

    CREATE TABLE contact_ports (
        identity TEXT PRIMARY KEY,
        port INTEGER NOT NULL
    )
    """,
    """
    ALTER TABLE jobs RENAME COLUMN needs_slot TO is_stand_in;
    ALTER TABLE jobs ADD remote_folder TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD depends_on TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD runs_after TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD started_at REAL;
    ALTER TABLE jobs ADD usage TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD phase TEXT NOT NULL DEFAULT 'unchanged';
    ALTER TABLE jobs ADD phase_since REAL;
    ALTER TABLE jobs ADD phase_reason TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD told_held INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD told_suspended INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD told_priority INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD told_to_end_at REAL;
    ALTER TABLE jobs ADD refusal TEXT NOT NULL DEFAULT '';
    UPDATE jobs SET is_stand_in = NOT is_stand_in;
    UPDATE jobs SET started_at = cleared_at WHERE scheduler_id NOT NULL
    """,
    """
    ALTER TABLE jobs ADD title TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD application TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD is_confined INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD is_interactive INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD progress TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE jobs ADD sequence INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE requests ADD original BLOB;  -- as it was sent
    UPDATE jobs SET sequence = CAST(accepted_at * 1e6 AS INTEGER);
    CREATE INDEX jobs_by_age ON jobs (identity, accepted_at, id);
    CREATE INDEX jobs_by_change ON jobs (identity, sequence)
    """,
    """
    ALTER TABLE jobs ADD moved_in TEXT NOT NULL DEFAULT 'null';
    ALTER TABLE jobs ADD moved_out TEXT NOT NULL DEFAULT 'null';
    ALTER TABLE jobs ADD trouble TEXT NOT NULL DEFAULT ''
    """,
    """
    ALTER TABLE jobs ADD has_barrier INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD lease_seconds INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD parent INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD plan TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD world TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD hosts TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD is_let_go INTEGER NOT NULL DEFAULT 0
    """,
    """
    ALTER TABLE jobs ADD project TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD count INTEGER NOT NULL DEFAULT 1;

    -- Of the jobs that have been forgotten.
    CREATE TABLE usage (
        day TEXT,
        identity TEXT,
        project TEXT,
        service TEXT,
        jobs INTEGER NOT NULL,
        failed INTEGER NOT NULL,
        wall_seconds REAL NOT NULL,
        slot_seconds REAL NOT NULL,
        cpu_seconds REAL NOT NULL,
        PRIMARY KEY (day, identity, project, service)
    ) WITHOUT ROWID
    """,
    """
    ALTER TABLE jobs ADD command TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD directory TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD expects_fetch INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD collected INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD collected_at REAL;
    ALTER TABLE jobs ADD passes_over_files INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD removed INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD removed_at REAL;
    ALTER TABLE jobs ADD results INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD keeps_directory INTEGER NOT NULL DEFAULT 0;

    -- Until now, the fresh directory of a job was a scratch directory in the home folder.
    -- Such a job is given the attribute that keeps its files until they have been fetched.
    UPDATE jobs SET directory = rtrim(home, '/') || '/gram_scratch_' || id
    WHERE files != 'gone' AND NOT discard AND id IN (
        SELECT job FROM requests WHERE instr(CAST(rsl AS TEXT), '(scratch_dir=.)')
        AND CAST(rsl AS TEXT) GLOB '*(directory=*/gram_scratch_' || job || '[)"]*'
    ) AND (files = 'in use' OR is_confined OR (stages_out AND failure_code NOT IN (0, 8)));
    UPDATE jobs SET expects_fetch = 1 WHERE directory != '' AND (is_confined OR NOT stages_out);
    UPDATE requests SET rsl = CAST(CAST(rsl AS TEXT) || '(results=./)' AS BLOB)
    WHERE job IN (SELECT id FROM jobs WHERE expects_fetch);

    -- Nobody knows what has been read, so all that is kept counts as unread.
    UPDATE jobs SET keeps_directory = directory != '',
        results = (directory != '') + 2 * (stdout_size > 0) + 4 * (stderr_size > 0)
    WHERE files = 'kept' AND NOT discard AND NOT is_stand_in
    """,
    """
    ALTER TABLE jobs ADD flooded_stream TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD is_restored INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD boot_id TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD boot_time REAL NOT NULL DEFAULT 0;

    -- It is filled and emptied, which leaves free pages for the time when the disk is full.
    CREATE TABLE spare (filler BLOB);

    -- Its one row has the latest sequence number at the time when jobs were last deleted.
    CREATE TABLE forgotten (sequence INTEGER NOT NULL);
    INSERT INTO forgotten VALUES (0);

    -- Its one row is a gatekeeper.jobs.expiry_clock.ExpiryClock.
    CREATE TABLE expiry_clock (now REAL NOT NULL, doubted_seconds REAL NOT NULL);
    INSERT INTO expiry_clock SELECT coalesce(max(time), 0), 0 FROM history;

    -- Until now, only its folder knew for how long a job on fork had been suspended (state 16).
    UPDATE jobs SET phase_since = (SELECT max(time) FROM history WHERE job = jobs.id),
        started_at = started_at + (
            SELECT total(next.time - this.time) FROM history this
            JOIN history next ON next.job = this.job AND next.step = this.step + 1
            WHERE this.job = jobs.id AND this.state = 16
        )
    WHERE adapter = 'fork' AND ended_at IS NULL AND started_at NOT NULL
    """,
    """
    -- Some columns get plainer names, and a job may have no proxy. The table is made anew, because
    -- SQLite cannot change a constraint, and cannot drop a column before version 3.35.
    CREATE TABLE new_jobs (
        -- Job
        id INTEGER PRIMARY KEY, revision INTEGER NOT NULL, sequence INTEGER NOT NULL,
        boot_id TEXT NOT NULL, boot_time REAL NOT NULL,
        -- JobSpec
        contact TEXT NOT NULL, identity TEXT NOT NULL, account TEXT NOT NULL,
        service TEXT NOT NULL, adapter TEXT NOT NULL, home TEXT NOT NULL, folder TEXT NOT NULL,
        remote_folder TEXT NOT NULL, cache TEXT NOT NULL, submission_id TEXT,
        title TEXT NOT NULL, command TEXT NOT NULL, directory TEXT NOT NULL,
        application TEXT NOT NULL, project TEXT NOT NULL, count INTEGER NOT NULL,
        is_confined INTEGER NOT NULL, is_interactive INTEGER NOT NULL,
        is_helper INTEGER NOT NULL, stages_in INTEGER NOT NULL, streams_out INTEGER NOT NULL,
        has_barrier INTEGER NOT NULL, lease_seconds INTEGER NOT NULL, parent INTEGER NOT NULL,
        plan TEXT NOT NULL,
        -- JobControl
        proxy_id TEXT REFERENCES credentials, priority INTEGER NOT NULL, holds INTEGER NOT NULL,
        depends_on TEXT NOT NULL, runs_after TEXT NOT NULL, wants_suspension INTEGER NOT NULL,
        is_detached INTEGER NOT NULL, stages_out INTEGER NOT NULL, redirections INTEGER NOT NULL,
        amendments INTEGER NOT NULL, commit_deadline REAL, final_commit_seconds INTEGER NOT NULL,
        approved_at REAL, world TEXT NOT NULL, discard INTEGER NOT NULL,
        expects_fetch INTEGER NOT NULL,
        -- JobStatus
        state INTEGER NOT NULL, accepted_at REAL NOT NULL, started_at REAL, ended_at REAL,
        exit_code INTEGER, failure_code INTEGER NOT NULL, reason TEXT NOT NULL,
        failure_detail TEXT NOT NULL, usage TEXT NOT NULL, progress TEXT NOT NULL,
        amendments_applied INTEGER NOT NULL, is_restored INTEGER NOT NULL,
        stdout_size INTEGER NOT NULL, stderr_size INTEGER NOT NULL, flooded_stream TEXT NOT NULL,
        staged_in TEXT NOT NULL, staged_out TEXT NOT NULL, transfer_error TEXT NOT NULL,
        files TEXT NOT NULL, keeps_directory INTEGER NOT NULL, results INTEGER NOT NULL,
        collected INTEGER NOT NULL, collected_at REAL, has_skipped_files INTEGER NOT NULL,
        removed INTEGER NOT NULL, removed_at REAL, hosts TEXT NOT NULL,
        is_released INTEGER NOT NULL, scheduler_id TEXT, phase TEXT NOT NULL, phase_since REAL,
        phase_reason TEXT NOT NULL, sent_hold INTEGER NOT NULL, sent_suspend INTEGER NOT NULL,
        sent_priority INTEGER NOT NULL, sent_cancel_at REAL, order_error TEXT NOT NULL,
        UNIQUE (submission_id, identity)
    );
    INSERT INTO new_jobs SELECT
        id, revision, sequence, boot_id, boot_time,
        contact, identity, account, service, adapter, home, folder, remote_folder, cache,
        submission_id, title, command, directory, application, project, count, is_confined,
        is_interactive, is_stand_in, stages_in, streams_out, has_barrier, lease_seconds, parent,
        plan,
        credential, priority, holds, depends_on, runs_after, wants_suspension, is_detached,
        stages_out, redirections, amendments, commit_by, final_commit_seconds, cleared_at, world,
        discard, expects_fetch,
        state, accepted_at, started_at, ended_at, exit_code, failure_code, reason,
        CASE failed_kind WHEN '' THEN ''
            ELSE failed_kind || char(10) || failed_source || char(10) || failed_destination END,
        usage, progress, amendments_applied, is_restored, stdout_size, stderr_size,
        flooded_stream, replace(moved_in, 'null', ''), replace(moved_out, 'null', ''), trouble,
        files, keeps_directory, results, collected, collected_at, passes_over_files, removed,
        removed_at, hosts, is_let_go, scheduler_id, phase, phase_since, phase_reason, told_held,
        told_suspended, told_priority, told_to_end_at, refusal
    FROM jobs;
    DROP TABLE jobs;
    ALTER TABLE new_jobs RENAME TO jobs;
    CREATE INDEX jobs_by_proxy ON jobs (proxy_id);
    CREATE INDEX jobs_by_end ON jobs (ended_at);
    CREATE INDEX jobs_by_age ON jobs (identity, accepted_at, id);
    CREATE INDEX jobs_by_change ON jobs (identity, sequence);
    ALTER TABLE history RENAME COLUMN is_news TO is_notable;

    -- The module that helper jobs run has moved.
    UPDATE requests SET rsl = CAST(replace(
        CAST(rsl AS TEXT), 'clients.commands.stock_helper', 'clients.globus.stock_helper'
    ) AS BLOB) WHERE job IN (SELECT id FROM jobs WHERE is_helper)
    """,
    """
    ALTER TABLE jobs ADD parents TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE jobs ADD is_chained INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD has_dependents INTEGER NOT NULL DEFAULT 0
    """,
    "ALTER TABLE jobs ADD tasks TEXT NOT NULL DEFAULT ''",
    """
    -- The groups and scopes with which an identity last submitted a job under an account.
    CREATE TABLE callers (
        identity TEXT,
        account TEXT,
        caller TEXT NOT NULL,  -- a gatekeeper.config.mapping.Caller, as JSON
        PRIMARY KEY (identity, account)
    ) WITHOUT ROWID;

    CREATE TABLE storage_tokens (
        id TEXT PRIMARY KEY,  -- the token's SHA-256
        token TEXT NOT NULL
    );
    ALTER TABLE jobs ADD storage_token_id TEXT
    """,
    """
    ALTER TABLE jobs ADD may_restart INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD has_rules INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD needs_site INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD attempts TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE jobs ADD interruption TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD earlier_attempts INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD earlier_submissions INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE jobs ADD earlier_usage TEXT NOT NULL DEFAULT '';
    ALTER TABLE jobs ADD rule_state TEXT NOT NULL DEFAULT ''
    """,
    # An earlier job may have a log. So it still gets a manager of its own if it is cancelled.
    "ALTER TABLE jobs ADD keeps_log INTEGER NOT NULL DEFAULT 1",
]
