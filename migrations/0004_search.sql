-- A search for rare text need not read every job. It gives the same jobs without this index, so a Postgres that lacks
-- pg_trgm, or does not allow it, still serves.
DO $$
BEGIN
    CREATE EXTENSION IF NOT EXISTS pg_trgm;
    CREATE INDEX jobs_by_text ON jobs USING gin (search_text gin_trgm_ops) WITH (gin_pending_list_limit = 256);
EXCEPTION WHEN OTHERS THEN
    RAISE WARNING 'searches of jobs go without an index: %', SQLERRM;
END
$$;
