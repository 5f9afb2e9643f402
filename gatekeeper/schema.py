"""The store's schema. A released step is never edited: a change is a new step at the end."""

MIGRATIONS = [
    """
    CREATE TABLE credentials (
        id TEXT PRIMARY KEY,  -- the certificate's SHA-256
        identity TEXT NOT NULL,
        expires REAL NOT NULL,
        pem TEXT NOT NULL
    );
    CREATE INDEX credentials_by_identity ON credentials (identity, expires);

    -- The columns are the fields of jobmanager.job.Job.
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
]
