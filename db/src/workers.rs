//! The pool: the workers that have been heard from lately, and their devices.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use luthier_spec::device::{DeviceClass, DeviceProfile};
use luthier_spec::wire::{Worker, WorkerDevice};
use serde_json::json;

use crate::{Db, Paging, Result, decode, ids, text};

pub(crate) fn is_gpu(device: &DeviceProfile) -> bool {
    !matches!(device.class, DeviceClass::Cpu | DeviceClass::CpuBf16)
}

/// What a job's row calls the device that it trains on.
pub(crate) fn place(worker: &str, device: &DeviceProfile) -> String {
    format!("{worker}/{}", device.device)
}

impl Db {
    /// Keeps a worker in the pool for `lifetime` from now. No two workers may have one name.
    pub async fn register_worker(&self, name: &str, devices: &[DeviceProfile], lifetime: Duration) -> Result<()> {
        let mut gpus = BTreeMap::new();
        for gpu in devices.iter().filter(|device| is_gpu(device)) {
            let most = gpus.entry(gpu.class).or_insert(0);
            *most = gpu.memory_bytes.max(*most);
        }
        sqlx::query!(
            "INSERT INTO workers (id, name, devices, gpus, expires_at)
             VALUES ($1, $2, $3::text::json, $4, now() + make_interval(secs => $5))
             ON CONFLICT (name) DO UPDATE SET devices = excluded.devices, gpus = excluded.gpus,
                 expires_at = excluded.expires_at, last_seen_at = now()",
            ids::fresh("worker-"),
            name,
            text(&devices),
            json!(gpus),
            lifetime.as_secs_f64(),
        )
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn retire_worker(&self, name: &str) -> Result<()> {
        sqlx::query!("DELETE FROM workers WHERE name = $1", name).execute(&self.pool).await?;
        Ok(())
    }

    /// Each kind of device in the pool once.
    pub async fn pool_devices(&self) -> Result<Vec<DeviceProfile>> {
        let query = sqlx::query_scalar!(
            r#"SELECT DISTINCT ON (device ->> 'class', device ->> 'name', device ->> 'memory_bytes') device AS "device!"
               FROM workers, json_array_elements(devices) AS device WHERE expires_at > now()"#,
        );
        query.fetch_all(&self.pool).await?.into_iter().map(decode).collect()
    }

    /// The workers in the pool. Each takes every kind of task.
    pub async fn worker_names(&self) -> Result<Vec<String>> {
        Ok(sqlx::query_scalar!("SELECT name FROM workers WHERE expires_at > now()").fetch_all(&self.pool).await?)
    }

    /// Newest first, naming only the jobs of `project`.
    pub async fn workers(&self, project: &str, paging: Paging<'_>) -> Result<Vec<Worker>> {
        let training = sqlx::query!(
            r#"SELECT worker AS "place!", CASE WHEN project_id = $1 THEN id END AS job_id
               FROM jobs WHERE worker IS NOT NULL AND status = 'running' ORDER BY lease_expires_at"#,
            project,
        );
        let training: HashMap<_, _> =
            training.fetch_all(&self.pool).await?.into_iter().map(|job| (job.place, job.job_id)).collect();
        let workers = sqlx::query!(
            "SELECT id, name, devices, created_at, last_seen_at FROM workers
             WHERE expires_at > now() AND id < $1 ORDER BY id DESC LIMIT $2",
            paging.below(),
            i64::from(paging.limit),
        );
        let workers = workers.fetch_all(&self.pool).await?.into_iter().map(|worker| {
            let devices = decode::<Vec<DeviceProfile>>(worker.devices)?.into_iter().map(|profile| {
                let job = training.get(&place(&worker.name, &profile));
                WorkerDevice { profile, busy: job.is_some(), job_id: job.cloned().flatten() }
            });
            Ok(Worker {
                id: worker.id,
                object: "worker".into(),
                devices: devices.collect(),
                name: worker.name,
                created_at: worker.created_at.timestamp(),
                last_seen_at: worker.last_seen_at.timestamp(),
            })
        });
        workers.collect()
    }
}
