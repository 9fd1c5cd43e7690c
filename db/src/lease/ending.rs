//! The ways in which a lease ends.

use luthier_spec::device::Needs;
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, Findings, JobSpec, Status, printable};
use serde_json::{Value, json};
use sqlx::PgConnection;

use super::{Held, Lease};
use crate::control::{enter, note_progress, waiting};
use crate::events::append_finding;
use crate::queue::NO_DEVICE_FITS;
use crate::{Db, Result, text};

/// This many crashes in a row, with no new checkpoint between them, fail a job.
const MAX_CRASHES: i32 = 3;
/// The same for workers that go silent. Nobody saw why, so it takes many more.
const MAX_LAPSES: i32 = 10;

#[derive(Clone, Debug)]
pub enum Ending {
    Succeeded,
    /// The job pauses if that was asked for, and otherwise waits for another worker.
    Stopped,
    /// The user's to fix, so it is not tried again.
    Failed(Findings),
    /// The job's process died or hung, for the reason given. Counts against the job.
    Crashed(String),
    /// Something that the job needs is out of reach. It is tried again later, however often.
    Postponed(String),
}

/// What preflight has made of a job that can train.
#[derive(Clone, Copy)]
pub struct Acceptance<'a> {
    /// As resolved.
    pub spec: &'a JobSpec,
    pub model_revision: Option<&'a str>,
    /// For the next leases.
    pub inputs: &'a Value,
    pub needs: &'a Needs,
    /// Its findings become events.
    pub preview: &'a Preview,
}

impl Lease {
    /// Ends a preflight by queueing the job.
    pub async fn accept(&self, acceptance: &Acceptance<'_>) -> Result<()> {
        let Acceptance { spec, model_revision, inputs, needs, preview } = *acceptance;
        let misfit = preview.findings.iter().find(|finding| finding.code == NO_DEVICE_FITS);
        let (mut tx, job) = self.fenced().await?;
        sqlx::query!(
            "UPDATE jobs SET spec = $2::text::json, model_revision = $3, inputs = $4::text::json, needs = $5,
                 fit_remedy = $6, preflight = $7::text::json
             WHERE id = $1",
            job.id,
            text(spec),
            model_revision,
            inputs.to_string(),
            json!(needs),
            misfit.map(|finding| printable(&finding.remedy)),
            text(preview),
        )
        .execute(&mut *tx)
        .await?;
        for warning in &preview.findings {
            append_finding(&mut tx, &job.id, warning).await?;
        }
        note_progress(&mut tx, &job.id).await?;
        enter(&mut tx, &job.id, Status::Queued, "The model and data are valid; waiting for a worker").await?;
        Ok(tx.commit().await?)
    }

    pub async fn end(&self, ending: &Ending) -> Result<()> {
        let (mut tx, job) = self.fenced().await?;
        match ending {
            Ending::Succeeded => enter(&mut tx, &job.id, Status::Succeeded, "The job has succeeded").await?,
            Ending::Stopped => job.hand_back(&mut tx, "The worker handed the job back").await?,
            Ending::Failed(findings) => job.fail(&mut tx, findings).await?,
            Ending::Postponed(reason) => {
                job.set_back(&mut tx, 0).await?;
                job.hand_back(&mut tx, &format!("Trying again shortly, because {reason}")).await?;
            }
            Ending::Crashed(reason) if job.set_back(&mut tx, 1).await? < MAX_CRASHES => {
                job.hand_back(&mut tx, &format!("Trying again after a crash: {reason}")).await?;
            }
            Ending::Crashed(reason) => {
                let message = format!("The job crashed {MAX_CRASHES} times without making progress. Last: {reason}");
                let remedy = "Check the worker's log and its free memory, then resume the job.";
                job.fail(&mut tx, &Finding::error("repeated_crashes", message, remedy).into()).await?;
            }
        }
        Ok(tx.commit().await?)
    }
}

impl Db {
    /// Frees the jobs of workers that have gone silent. A lease that ran out while Postgres was down says nothing of
    /// its worker, which gets ten seconds to reconnect, and so keeps the steps that it trained meanwhile.
    pub async fn release_lapsed_leases(&self) -> Result<()> {
        let mut tx = self.pool.begin().await?;
        let lapsed = sqlx::query_as!(
            Held,
            r#"SELECT id, step, sparkline, pause_requested, inputs IS NOT NULL AS "accepted!"
               FROM jobs WHERE worker IS NOT NULL AND lease_expires_at < now()
                 AND (lease_expires_at > pg_postmaster_start_time() OR now() - pg_postmaster_start_time() > '10s')
               FOR NO KEY UPDATE SKIP LOCKED"#,
        );
        for job in lapsed.fetch_all(&mut *tx).await? {
            job.lapse(&mut tx).await?;
        }
        Ok(tx.commit().await?)
    }
}

impl Held {
    async fn lapse(&self, tx: &mut PgConnection) -> Result<()> {
        let count = sqlx::query_scalar!("UPDATE jobs SET lapses = lapses + 1 WHERE id = $1 RETURNING lapses", self.id);
        if count.fetch_one(&mut *tx).await? < MAX_LAPSES {
            return self.hand_back(tx, "The worker stopped answering; waiting for another").await;
        }
        let message = format!(
            "{MAX_LAPSES} workers in a row stopped answering while they held the job, with no checkpoint between"
        );
        let remedy =
            "Check whether the job exhausts their memory, or give it a shorter checkpoint.every_steps, then resume it.";
        self.fail(tx, &Finding::error("repeated_worker_loss", message, remedy).into()).await
    }

    async fn hand_back(&self, tx: &mut PgConnection, reason: &str) -> Result<()> {
        if self.pause_requested {
            enter(tx, &self.id, Status::Paused, "Paused").await
        } else {
            enter(tx, &self.id, waiting(self.accepted), reason).await
        }
    }

    async fn fail(&self, tx: &mut PgConnection, findings: &Findings) -> Result<()> {
        sqlx::query!("UPDATE jobs SET findings = $2::text::json WHERE id = $1", self.id, text(findings))
            .execute(&mut *tx)
            .await?;
        enter(tx, &self.id, Status::Failed, &format!("The job has failed: {findings}")).await
    }

    /// Delays the next claim by 0, 1, 3, 7 and up to 63 seconds. Gives the number of crashes in a row.
    async fn set_back(&self, tx: &mut PgConnection, crashes: i32) -> Result<i32> {
        let update = sqlx::query_scalar!(
            "UPDATE jobs SET crashes = crashes + $2, setbacks = setbacks + 1,
                 not_before = now() + make_interval(secs => 2 ^ least(setbacks, 6) - 1)
             WHERE id = $1 RETURNING crashes",
            self.id,
            crashes,
        );
        Ok(update.fetch_one(tx).await?)
    }
}
