-- Projects' grants, the pool, the fair queue, uploads in parts, and the sweep of storage.

ALTER TABLE projects
    ADD roots     text[] NOT NULL DEFAULT '{}',
    ADD hub_token text;

ALTER TABLE api_keys
    ADD redacted     text, -- null for a key that a server was configured with
    ADD last_used_at timestamptz;

CREATE TABLE workers (
    id           text COLLATE "C" PRIMARY KEY,
    name         text NOT NULL UNIQUE,
    devices      json NOT NULL,
    gpus         jsonb NOT NULL, -- for each class of GPU that it has, the most memory
    created_at   timestamptz NOT NULL DEFAULT now(),
    last_seen_at timestamptz NOT NULL DEFAULT now(),
    expires_at   timestamptz NOT NULL
);

-- When a project last had a job taken out of each waiting status. It breaks ties in the fair share.
CREATE TABLE turns (
    project_id text COLLATE "C" NOT NULL REFERENCES projects,
    status     text NOT NULL,
    taken_at   timestamptz NOT NULL,
    PRIMARY KEY (project_id, status)
);

ALTER TABLE jobs RENAME upload_ids TO source_ids; -- of the files and checkpoints that its spec names
ALTER TABLE jobs
    ADD by_admin    boolean NOT NULL DEFAULT true,
    ADD priority    integer NOT NULL DEFAULT 0,
    ADD lapses      integer NOT NULL DEFAULT 0, -- of its leases, since the last progress
    ADD needs       jsonb, -- bytes for each class of device; null fits any
    ADD fit_remedy  text, -- the change that would fit the pool as preflight saw it
    ADD preflight   json,
    ADD search_text text NOT NULL DEFAULT '',
    ADD sparkline   real[] NOT NULL DEFAULT '{}';
ALTER TABLE jobs ALTER by_admin DROP DEFAULT;

-- The mean loss of each stretch of steps up to last_step, or NaN. Stretches are as long as the least power of two that
-- makes at most 64 of them. db/src/sparkline.rs extends the same array step by step.
CREATE FUNCTION sparkline_of(job text, last_step bigint) RETURNS real[] LANGUAGE sql STABLE AS $$
    WITH stretch AS (
        SELECT min(1::bigint << power) AS steps FROM generate_series(0, 56) AS power WHERE 64::bigint << power >= last_step
    ), means AS (
        SELECT (step - 1) / steps AS place, avg((data ->> 'train_loss')::float8) AS loss
        FROM events, stretch WHERE job_id = job COLLATE "C" AND step <= last_step GROUP BY 1
    )
    SELECT coalesce(array_agg(coalesce(loss::real, 'NaN') ORDER BY place), '{}')
    FROM stretch CROSS JOIN generate_series(0, (last_step + steps - 1) / steps - 1) AS place LEFT JOIN means USING (place)
$$;

-- Postgres reads no field of a document that holds \u0000 anywhere.
UPDATE jobs SET sparkline = sparkline_of(id, step), search_text = (
    SELECT left(lower(concat_ws(E'\n', id, document ->> 'suffix', document ->> 'model', (
        SELECT string_agg(key || '=' || value, E'\n') FROM jsonb_each_text(metadata)
    ))), 600)
    FROM CAST(replace(spec::text, '\u0000', '\u0020') AS json) AS document
);

-- A search or a filter by status reads this index alone, and then only the rows of its page.
DROP INDEX jobs_by_project;
CREATE INDEX jobs_by_project ON jobs (project_id, id) INCLUDE (status, search_text);
DROP INDEX jobs_by_status;
CREATE INDEX jobs_by_status ON jobs (status, project_id, priority DESC, id);

-- The objects under projects/PROJECT/content/ that a job holds. Jobs share a name while any of them lives, and no name
-- is given out again after that, so a late delete cannot hit a new copy.
CREATE TABLE job_contents (
    job_id     text COLLATE "C" NOT NULL REFERENCES jobs ON DELETE CASCADE,
    project_id text COLLATE "C" NOT NULL REFERENCES projects,
    sha256     text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    PRIMARY KEY (job_id, sha256)
);
CREATE INDEX job_contents_by_hash ON job_contents (project_id, sha256);
INSERT INTO job_contents
SELECT DISTINCT id, project_id, found[1], found[1]
FROM jobs, regexp_matches(inputs::text, '"projects/[^/"]+/content/([0-9a-f]{64})"', 'g') AS found;

CREATE TABLE multipart_uploads (
    id         text COLLATE "C" PRIMARY KEY,
    project_id text COLLATE "C" NOT NULL REFERENCES projects,
    filename   text NOT NULL,
    purpose    text NOT NULL,
    bytes      bigint NOT NULL,
    status     text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'completed', 'cancelled')),
    file_id    text COLLATE "C",
    created_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL
);
CREATE INDEX multipart_uploads_by_expiry ON multipart_uploads (expires_at);

CREATE TABLE upload_parts (
    id        text COLLATE "C" PRIMARY KEY,
    upload_id text COLLATE "C" NOT NULL REFERENCES multipart_uploads ON DELETE CASCADE,
    bytes     bigint NOT NULL,
    sha256    text NOT NULL
);
CREATE INDEX upload_parts_by_upload ON upload_parts (upload_id);

-- What is to be deleted from storage. Nothing is ever deleted merely because the database does not know it.
CREATE TABLE garbage (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    project_id text COLLATE "C" NOT NULL REFERENCES projects,
    kind       text NOT NULL CHECK (kind IN ('file', 'parts', 'content', 'job', 'attempts')),
    name       text COLLATE "C" NOT NULL,
    due_at     timestamptz NOT NULL,
    taken      boolean NOT NULL DEFAULT false
);
CREATE INDEX garbage_by_time ON garbage (due_at);
CREATE INDEX garbage_by_name ON garbage (name);
INSERT INTO garbage (project_id, kind, name, due_at) SELECT project_id, 'attempts', id, now() FROM jobs WHERE attempt > 2;
