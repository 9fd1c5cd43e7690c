//! The stored jobs. One of each kind is made as a worker would make it, and Postgres copies it.

use std::time::Duration;

use anyhow::{Context, Result};
use luthier_db::{Acceptance, Db, Ending, Lease, NewJob, Repeat, Task};
use luthier_spec::device::{DeviceClass, DeviceProfile, Needs};
use luthier_spec::preview::Preview;
use luthier_spec::{JobSpec, Metrics};
use serde_json::json;
use sqlx::{Connection, Executor, PgConnection};

use crate::{Args, KEY};

pub const LEASE: Duration = Duration::from_secs(20);
const STEPS: u64 = 100;
const LONG_RUN_STEPS: u64 = 100_000;

pub struct Stored {
    pub ended: Vec<String>,
    pub queued: Vec<String>,
    pub long_run: String,
}

pub fn gpu() -> DeviceProfile {
    let (device, name) = ("cuda:0".into(), "Simulated GPU".into());
    DeviceProfile { device, name, class: DeviceClass::Sm89, memory_bytes: 24 << 30, flops: 1e14 }
}

/// With numbers as long as a trainer's.
pub fn metrics(step: u64, total_steps: u64) -> Metrics {
    let wave = (step as f64).sin().abs();
    Metrics {
        step,
        total_steps,
        epoch: step as f64 / 37.0,
        train_loss: 1.0 + wave,
        train_mean_token_accuracy: wave / 3.0,
        learning_rate: 2e-4 * wave,
        grad_norm: 2.0 * wave,
        tokens: 4096,
        tokens_per_second: 9000.0 + wave,
        memory_bytes: 9 << 30,
        ..Metrics::default()
    }
}

pub async fn prepare(args: &Args, db: &Db, url: &str) -> Result<Stored> {
    let mut sql = PgConnection::connect(url).await?;
    sql.execute("DELETE FROM jobs WHERE status <> 'succeeded'; DELETE FROM workers").await?;
    // No file outlives a run, so the next may use another storage.
    sql.execute("DELETE FROM storage_mark").await?;
    if ids(&mut sql, "succeeded").await?.len() != args.jobs as usize + 1 {
        eprintln!("storing {} jobs; this takes minutes", args.jobs);
        sql.execute("TRUNCATE jobs CASCADE").await?;
        train(db, LONG_RUN_STEPS).await?;
        copy(&mut sql, &train(db, STEPS).await?, args.jobs - 1).await?;
        sql.execute("VACUUM (FREEZE, ANALYZE)").await?;
    }
    copy(&mut sql, &queue(db).await?, (args.workers + args.queued).saturating_sub(1)).await?;
    sql.execute("VACUUM ANALYZE jobs").await?;
    sql.execute("CHECKPOINT").await?;

    let mut ended = ids(&mut sql, "succeeded").await?;
    let steps = sqlx::query_scalar::<_, i64>("SELECT sum(step)::bigint FROM jobs").fetch_one(&mut sql).await?;
    println!("{} ended jobs and {steps} metrics are stored", ended.len());
    // The workers take the oldest.
    let queued = ids(&mut sql, "queued").await?.split_off(args.workers as usize);
    Ok(Stored { long_run: ended.remove(0), ended, queued })
}

async fn ids(sql: &mut PgConnection, status: &str) -> Result<Vec<String>> {
    Ok(sqlx::query_scalar("SELECT id FROM jobs WHERE status = $1 ORDER BY id").bind(status).fetch_all(sql).await?)
}

async fn claim(db: &Db, task: Task<'_>) -> Result<Lease> {
    db.claim(task, "filler", Duration::from_secs(3600)).await?.context("there is no job to claim")
}

async fn queue(db: &Db) -> Result<String> {
    let caller = db.authenticate(KEY).await?.context("the key is gone")?;
    let spec = &JobSpec::new("owner/model", "file-0");
    db.create_job(&NewJob { caller: &caller, spec, repeat: Repeat::No }, &[]).await?;
    let lease = claim(db, Task::Preflight).await?;
    let (needs, preview) =
        (&Needs([(gpu().class, 10 << 30)].into()), &Preview { spec: Some(spec.clone()), ..Preview::default() });
    lease.accept(&Acceptance { spec, model_revision: None, inputs: &json!({}), needs, preview }).await?;
    Ok(lease.job_id)
}

async fn train(db: &Db, steps: u64) -> Result<String> {
    queue(db).await?;
    let lease = claim(db, Task::Train(&gpu())).await?;
    lease.started(0, &lease.spec, "Training", json!({})).await?;
    for batch in (1..=steps).map(|step| metrics(step, steps)).collect::<Vec<_>>().chunks(10_000) {
        lease.metrics(batch).await?;
    }
    lease.end(&Ending::Succeeded).await?;
    Ok(lease.job_id)
}

/// Each copy has the original's events, and metadata that one in a hundred shares.
async fn copy(sql: &mut PgConnection, job_id: &str, copies: u32) -> Result<()> {
    let mut tx = sql.begin().await?;
    // Skips the check of each event's foreign key.
    tx.execute("SET LOCAL session_replication_role = replica").await?;
    let insert = sqlx::query(
        "WITH copies AS (
             INSERT INTO jobs
             SELECT copy.* FROM jobs, generate_series(1, $2) AS n, jsonb_populate_record(jobs, jsonb_build_object(
                 'id', id || lpad(n::text, 7, '0'),
                 'metadata', jsonb_build_object('team', (n % 100)::text),
                 'search_text', search_text || E'\nteam=' || n % 100 || E'\nrun-' || n || '.'
             )) AS copy
             WHERE jobs.id = $1 RETURNING id
         )
         INSERT INTO events
         SELECT copies.id, original.* FROM copies, LATERAL (
             SELECT number, step, created_at, level, message, data FROM events
             WHERE job_id = $1 AND copies.id IS NOT NULL ORDER BY number
         ) AS original",
    );
    insert.bind(job_id).bind(i64::from(copies)).execute(&mut *tx).await?;
    Ok(tx.commit().await?)
}
