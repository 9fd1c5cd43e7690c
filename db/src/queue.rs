//! Whose turn it is, and what a waiting job is told.
//!
//! The next job comes from the project that has the fewest at work, and among those from the one that has waited
//! longest for a turn. Within a project, jobs go by priority and then by age.

use std::collections::HashMap;

use luthier_spec::Status;
use luthier_spec::device::{DeviceProfile, Needs};
use luthier_spec::wire::Job;
use sqlx::PgExecutor;

use crate::workers::is_gpu;
use crate::{Db, Result, Task, decode, text};

/// The code of preflight's warning whose remedy is the change that would fit the pool.
pub(crate) const NO_DEVICE_FITS: &str = "no_device_fits";

/// The job that is next for this task. A CPU leaves alone what a GPU of the pool fits, as it would take far longer.
pub(crate) async fn next(executor: impl PgExecutor<'_>, task: Task<'_>) -> Result<Option<String>> {
    let device = task.device();
    let query = sqlx::query_scalar!(
        "WITH better AS MATERIALIZED (
             SELECT key AS class, max(value::numeric) AS bytes FROM workers, jsonb_each(gpus)
             WHERE $4 AND expires_at > now() GROUP BY key
         )
         SELECT head.id FROM projects
         CROSS JOIN LATERAL (
             SELECT id FROM jobs
             WHERE status = $1 AND project_id = projects.id AND worker IS NULL AND not_before <= now()
               AND (needs IS NULL OR $2::text IS NULL OR (needs -> $2)::numeric <= $3::bigint)
               AND NOT EXISTS (SELECT FROM better WHERE needs IS NULL OR (needs -> class)::numeric <= bytes)
             ORDER BY priority DESC, id LIMIT 1
         ) AS head
         LEFT JOIN turns ON turns.project_id = projects.id AND turns.status = $1
         ORDER BY (
             SELECT count(*) FROM jobs
             WHERE project_id = projects.id AND worker IS NOT NULL AND status = replace($1, 'queued', 'running')
         ), taken_at NULLS FIRST, projects.id
         LIMIT 1",
        text(&task.waiting_status()),
        device.map(|device| device.class.to_string()),
        device.map(|device| i64::try_from(device.memory_bytes).unwrap_or(i64::MAX)),
        device.is_some_and(|device| !is_gpu(device)),
    );
    Ok(query.fetch_optional(executor).await?)
}

/// A project's part of the queue.
struct Share {
    project: String,
    running: i64,
    queued: i64,
}

/// The place of the job with `rank` jobs of its own project before it, if no job ended meanwhile. `shares` are in the
/// order in which projects win ties: one that must first catch up with another has by then had the later turn.
fn position(shares: &[Share], project: &str, rank: i64) -> Option<u64> {
    let own = shares.iter().position(|share| share.project == project)?;
    let level = shares[own].running + rank;
    let ahead =
        |(place, share): (usize, &Share)| (level - share.running + i64::from(place < own)).clamp(0, share.queued);
    Some(shares.iter().enumerate().map(ahead).sum::<i64>() as u64 + 1)
}

/// What decides whether a waiting job can be claimed.
struct Wait {
    needs: Option<Needs>,
    fit_remedy: Option<String>,
    delayed: bool,
}

impl Wait {
    fn explain(&self, status: Status, pool: &[DeviceProfile]) -> String {
        let fitting = || pool.iter().filter(|device| self.needs.as_ref().is_none_or(|needs| needs.met_by(device)));
        match (status, &self.needs) {
            _ if pool.is_empty() => {
                "Waiting for a worker: the pool has none that trains. Start one with `luthier worker`.".into()
            }
            _ if self.delayed => "Waiting a moment before the next try. The job's events say why.".into(),
            (Status::ValidatingFiles, _) => "Waiting for a worker to check the model and data.".into(),
            (_, Some(needs)) if fitting().next().is_none() => self.explain_misfit(needs, pool),
            _ if fitting().any(is_gpu) => "Waiting for a free GPU that fits the job.".into(),
            _ => "Waiting for a free device that fits the job.".into(),
        }
    }

    fn explain_misfit(&self, needs: &Needs, pool: &[DeviceProfile]) -> String {
        let gib = |bytes: u64| format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30));
        let capable = pool.iter().filter_map(|device| Some((device, *needs.0.get(&device.class)?)));
        let cause = match capable.min_by_key(|(device, needed)| needed.saturating_sub(device.memory_bytes)) {
            Some((DeviceProfile { name, memory_bytes, .. }, needed)) => {
                format!("it needs {}, and the pool's nearest, {name}, has {}", gib(needed), gib(*memory_bytes))
            }
            None => {
                let classes: Vec<_> = needs.0.keys().map(ToString::to_string).collect();
                format!("its precision needs one of the class {}, and the pool has none", classes.join(" or "))
            }
        };
        let usual = "Add such a worker, or preview the job to see a change that would fit.";
        format!("Waiting for a device that fits the job: {cause}. {}", self.fit_remedy.as_deref().unwrap_or(usual))
    }
}

impl Db {
    /// Fills in `queue_position` and `waiting_for` of one project's jobs.
    pub(crate) async fn describe_waits(&self, project: &str, jobs: &mut [Job]) -> Result<()> {
        let waits = |job: &Job| matches!(job.status, Status::Queued | Status::ValidatingFiles) && job.worker.is_none();
        let ids: Vec<_> = jobs.iter().filter(|job| waits(job)).map(|job| job.id.clone()).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let rows = sqlx::query!(
            r#"SELECT id, needs, fit_remedy, not_before > now() AS "delayed!", rank AS "rank?"
               FROM jobs LEFT JOIN (
                   SELECT * FROM (
                       SELECT id, row_number() OVER (ORDER BY priority DESC, id) - 1 AS rank
                       FROM jobs WHERE status = 'queued' AND project_id = $1
                   ) AS own WHERE id = ANY ($2)
               ) AS ranked USING (id)
               WHERE id = ANY ($2)"#,
            project,
            &ids,
        );
        let mut rows: HashMap<_, _> =
            rows.fetch_all(&self.pool).await?.into_iter().map(|row| (row.id.clone(), row)).collect();
        let (pool, shares) = (self.pool_devices().await?, self.shares().await?);
        for job in jobs {
            let Some(row) = rows.remove(&job.id) else { continue };
            let wait =
                Wait { needs: row.needs.map(decode).transpose()?, fit_remedy: row.fit_remedy, delayed: row.delayed };
            job.waiting_for = Some(wait.explain(job.status, &pool));
            // A job that was claimed between these reads was the first.
            let place = row.rank.and_then(|rank| position(&shares, project, rank)).unwrap_or(1);
            job.queue_position = (job.status == Status::Queued).then_some(place);
        }
        Ok(())
    }

    async fn shares(&self) -> Result<Vec<Share>> {
        let query = sqlx::query_as!(
            Share,
            r#"SELECT jobs.project_id AS "project!", running AS "running!", queued AS "queued!"
               FROM (
                   SELECT project_id, count(*) FILTER (WHERE status = 'running') AS running,
                          count(*) FILTER (WHERE status = 'queued') AS queued
                   FROM jobs WHERE status IN ('queued', 'running') GROUP BY project_id
               ) AS jobs
               LEFT JOIN turns ON turns.project_id = jobs.project_id AND turns.status = 'queued'
               ORDER BY running DESC, taken_at NULLS FIRST, jobs.project_id"#,
        );
        Ok(query.fetch_all(&self.pool).await?)
    }
}
