-- Work for the pool besides jobs.

-- A preview or a chat, for as long as its client waits. Unlogged, so that no prompt reaches the write-ahead log or a
-- replica, and no token waits for a disk. A crash of Postgres empties the table, and the clients are told to try again.
CREATE UNLOGGED TABLE calls (
    id               text COLLATE "C" PRIMARY KEY,
    project_id       text COLLATE "C" NOT NULL,
    kind             text NOT NULL CHECK (kind IN ('preview', 'chat')),
    job_id           text COLLATE "C", -- whose model a chat needs
    question         json NOT NULL,
    created_at       timestamptz NOT NULL DEFAULT now(),
    wanted_until     timestamptz NOT NULL, -- renewed by the server that holds the client's connection
    declined_by      text[] NOT NULL DEFAULT '{}', -- workers that have no room for the model
    worker           text,
    lease_expires_at timestamptz,
    reply            json
);

CREATE TABLE exports (
    id               text COLLATE "C" PRIMARY KEY,
    job_id           text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    checkpoint_id    text COLLATE "C" NOT NULL, -- no reference: an export outlives a checkpoint that is pruned
    format           text NOT NULL,
    status           text NOT NULL DEFAULT 'queued' CHECK (status IN ('queued', 'running', 'succeeded', 'failed')),
    created_at       timestamptz NOT NULL DEFAULT now(),
    findings         json, -- why it failed
    files            json, -- in storage, once it has succeeded

    -- Leased as a job is. While it is queued, lease_expires_at is the earliest time for the next claim.
    attempt          bigint NOT NULL DEFAULT 0,
    lease_expires_at timestamptz NOT NULL DEFAULT now(),
    tries            integer NOT NULL DEFAULT 0, -- attempts, less those that an outage or a shutdown ended

    UNIQUE (job_id, checkpoint_id, format)
);
CREATE INDEX exports_unfinished ON exports (id) WHERE status IN ('queued', 'running');
