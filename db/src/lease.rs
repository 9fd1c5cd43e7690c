//! A worker's hold on a job.
//!
//! Each claim raises the job's attempt number, and each write checks that number under the row's lock, so a worker that
//! wakes after its lease can publish nothing. All times are the database's.

mod ending;
mod progress;

use std::time::Duration;

use luthier_spec::device::DeviceProfile;
use luthier_spec::{JobSpec, Status};
use serde_json::Value;
use sqlx::PgTransaction;

pub use ending::{Acceptance, Ending};

use crate::control::{enter, waiting};
use crate::{Db, Error, Result, decode, queue, text, workers};

/// The kinds of work on a job. They are claimed apart, so that a preflight never waits behind a training run.
#[derive(Clone, Copy, Debug)]
pub enum Task<'a> {
    Preflight,
    /// A job that fits this device.
    Train(&'a DeviceProfile),
}

impl<'a> Task<'a> {
    pub(crate) fn device(self) -> Option<&'a DeviceProfile> {
        if let Self::Train(device) = self { Some(device) } else { None }
    }

    pub(crate) fn waiting_status(self) -> Status {
        waiting(self.device().is_some())
    }
}

/// What a heartbeat tells the worker to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directive {
    Continue,
    /// Save a checkpoint, then end with [`Ending::Stopped`].
    Pause,
    /// Drop the work. The lease has ended.
    Cancel,
}

/// Every method that writes fails with [`Error::LeaseLost`] once the lease has ended, and may be repeated after a lost
/// reply: at worst a message appears twice.
#[derive(Clone)]
pub struct Lease {
    pub job_id: String,
    pub project: String,
    pub attempt: u64,
    pub spec: JobSpec,
    /// What preflight gave to [`Lease::accept`].
    pub inputs: Option<Value>,
    duration: Duration,
    db: Db,
}

impl Db {
    /// Takes the job whose turn it is for this task. The lease lapses if it has no heartbeat for `duration`.
    pub async fn claim(&self, task: Task<'_>, worker: &str, duration: Duration) -> Result<Option<Lease>> {
        // Servers do this too, so only an idle device spends time on it.
        if task.device().is_some() {
            self.release_lapsed_leases().await?;
        }
        // An idle worker's look takes no lock.
        while queue::next(&self.pool, task).await?.is_some() {
            if let Some(lease) = self.claim_in_turn(task, worker, duration).await? {
                return Ok(Some(lease));
            }
        }
        Ok(None)
    }

    async fn claim_in_turn(&self, task: Task<'_>, worker: &str, duration: Duration) -> Result<Option<Lease>> {
        let status = text(&task.waiting_status());
        let worker = task.device().map_or(worker.to_owned(), |device| workers::place(worker, device));
        let mut tx = self.pool.begin().await?;
        // Claims at the same moment would all find the same project short of its share.
        sqlx::query!("SELECT FROM pg_advisory_xact_lock(hashtext('luthier ' || $1))", status).execute(&mut *tx).await?;
        let Some(id) = queue::next(&mut *tx, task).await? else { return Ok(None) };
        let claim = sqlx::query!(
            "WITH claimed AS (
                 UPDATE jobs SET attempt = attempt + 1, worker = $3,
                     lease_expires_at = clock_timestamp() + make_interval(secs => $4)
                 WHERE id = $1 AND status = $2 AND worker IS NULL
                 RETURNING project_id, attempt, spec, inputs
             ), turn AS (
                 INSERT INTO turns SELECT project_id, $2, clock_timestamp() FROM claimed
                 ON CONFLICT (project_id, status) DO UPDATE SET taken_at = excluded.taken_at
             )
             SELECT * FROM claimed",
            id,
            status,
            worker,
            duration.as_secs_f64(),
        );
        let Some(job) = claim.fetch_optional(&mut *tx).await? else { return Ok(None) };
        if task.device().is_some() {
            enter(&mut tx, &id, Status::Running, &format!("Running on {worker}")).await?;
        }
        tx.commit().await?;
        Ok(Some(Lease {
            job_id: id,
            project: job.project_id,
            attempt: job.attempt as u64,
            spec: decode(job.spec)?,
            inputs: job.inputs,
            duration,
            db: self.clone(),
        }))
    }
}

impl Lease {
    /// Keeps the lease. It writes only when a tenth of the lease has passed, so it can be called often.
    pub async fn heartbeat(&self) -> Result<Directive> {
        let beat = sqlx::query!(
            r#"WITH renewal AS (
                   UPDATE jobs SET lease_expires_at = now() + make_interval(secs => $3)
                   WHERE id = $1 AND attempt = $2 AND lease_expires_at < now() + make_interval(secs => $3) * 0.9
               )
               SELECT status, pause_requested, worker IS NOT NULL AS "held!" FROM jobs WHERE id = $1 AND attempt = $2"#,
            self.job_id,
            self.attempt as i64,
            self.duration.as_secs_f64(),
        );
        let job = beat.fetch_optional(&self.db.pool).await?.ok_or(Error::LeaseLost)?;
        match decode(job.status)? {
            Status::Cancelled => Ok(Directive::Cancel),
            _ if !job.held => Err(Error::LeaseLost),
            _ if job.pause_requested => Ok(Directive::Pause),
            _ => Ok(Directive::Continue),
        }
    }

    /// Begins a transaction that holds the job's row, if the lease still holds the job.
    async fn fenced(&self) -> Result<(PgTransaction<'static>, Held)> {
        let mut tx = self.db.pool.begin().await?;
        let lock = sqlx::query_as!(
            Held,
            r#"SELECT id, step, sparkline, pause_requested, inputs IS NOT NULL AS "accepted!"
               FROM jobs WHERE id = $1 AND attempt = $2 AND worker IS NOT NULL FOR NO KEY UPDATE"#,
            self.job_id,
            self.attempt as i64,
        );
        let job = lock.fetch_optional(&mut *tx).await?.ok_or(Error::LeaseLost)?;
        Ok((tx, job))
    }
}

/// A leased job whose row is locked.
struct Held {
    id: String,
    step: i64,
    sparkline: Vec<f32>,
    pause_requested: bool,
    accepted: bool,
}
