BEGIN TRANSACTION;
CREATE TABLE gravity_facts (
        session_id TEXT NOT NULL REFERENCES gravity_sessions ON DELETE CASCADE,
        seq BIGINT NOT NULL,
        fact TEXT NOT NULL,
        PRIMARY KEY (session_id, seq)
    );
CREATE TABLE gravity_format (version INTEGER NOT NULL);
INSERT INTO "gravity_format" VALUES(1);
CREATE TABLE gravity_requests (
        id TEXT PRIMARY KEY,
        session_id TEXT NOT NULL REFERENCES gravity_sessions ON DELETE CASCADE,
        seq BIGINT NOT NULL,
        waiting BOOLEAN NOT NULL,
        expires_at DOUBLE PRECISION,
        long_id TEXT
    ) WITHOUT ROWID;
CREATE TABLE gravity_sessions (
        id TEXT PRIMARY KEY,
        agent TEXT NOT NULL DEFAULT '',
        status TEXT NOT NULL DEFAULT 'idle',
        length BIGINT NOT NULL DEFAULT 0,
        updated DOUBLE PRECISION NOT NULL DEFAULT 0,
        owner TEXT NOT NULL,
        epoch BIGINT NOT NULL,
        lease_until DOUBLE PRECISION,
        long_id TEXT
    ) WITHOUT ROWID;
CREATE INDEX gravity_sessions_updated ON gravity_sessions (updated, id);
CREATE INDEX gravity_sessions_unfinished ON gravity_sessions (id) WHERE status IN ('ready', 'running');
CREATE INDEX gravity_requests_session ON gravity_requests (session_id);
CREATE INDEX gravity_requests_waiting ON gravity_requests (id) WHERE waiting;
CREATE INDEX gravity_requests_due ON gravity_requests (expires_at) WHERE waiting AND expires_at IS NOT NULL;
COMMIT;
