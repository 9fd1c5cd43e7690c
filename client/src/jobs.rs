//! Jobs, and what belongs to them.

use luthier_spec::export::{Export, ExportRequest};
use luthier_spec::preview::Preview;
use luthier_spec::wire::{Checkpoint, Deleted, Event, Job, MetricColumns};
use luthier_spec::{JobSpec, Status};
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde_json::json;

use crate::{Client, PAGE, Result, fetch, list, list_all, retrying, send};

const EVENTS_PAGE: usize = 10_000;

#[derive(Default, Serialize)]
pub struct JobFilter {
    pub status: Option<Status>,
    /// A part of the id, the name or the model.
    pub search: Option<String>,
}

impl Client {
    pub async fn create_job(&self, spec: &JobSpec) -> Result<Job> {
        let key = format!("{:032x}", rand::random::<u128>());
        fetch(|| self.jobs_request(Method::POST, &[]).header("idempotency-key", &key).json(spec)).await
    }

    /// Preflight's report. A job that would be refused is no error here.
    pub async fn preview(&self, spec: &JobSpec) -> Result<Preview> {
        self.call(Method::POST, &["v1", "fine_tuning", "preview"], Some(&json!(spec))).await
    }

    pub async fn job(&self, id: &str) -> Result<Job> {
        fetch(|| self.jobs_request(Method::GET, &[id])).await
    }

    /// Newest first.
    pub async fn jobs(&self, filter: &JobFilter, most: usize) -> Result<Vec<Job>> {
        list(|| self.jobs_request(Method::GET, &[]).query(filter), PAGE, most).await
    }

    pub async fn pause(&self, id: &str) -> Result<Job> {
        fetch(|| self.jobs_request(Method::POST, &[id, "pause"])).await
    }

    pub async fn resume(&self, id: &str) -> Result<Job> {
        fetch(|| self.jobs_request(Method::POST, &[id, "resume"])).await
    }

    pub async fn cancel(&self, id: &str) -> Result<Job> {
        fetch(|| self.jobs_request(Method::POST, &[id, "cancel"])).await
    }

    pub async fn delete_job(&self, id: &str) -> Result<Deleted> {
        fetch(|| self.jobs_request(Method::DELETE, &[id])).await
    }

    /// All so far, oldest first.
    pub async fn events(&self, job_id: &str) -> Result<Vec<Event>> {
        let mut events = list(|| self.jobs_request(Method::GET, &[job_id, "events"]), EVENTS_PAGE, usize::MAX).await?;
        events.reverse();
        Ok(events)
    }

    /// All of them, newest first.
    pub async fn checkpoints(&self, job_id: &str) -> Result<Vec<Checkpoint>> {
        list_all(|| self.jobs_request(Method::GET, &[job_id, "checkpoints"])).await
    }

    pub async fn metrics(&self, job_id: &str) -> Result<MetricColumns> {
        fetch(|| self.jobs_request(Method::GET, &[job_id, "metrics"])).await
    }

    /// `format` is `csv` or `tensorboard`.
    pub async fn metrics_file(&self, job_id: &str, format: &str) -> Result<Vec<u8>> {
        let request = || self.jobs_request(Method::GET, &[job_id, "metrics"]).query(&[("format", format)]);
        retrying(|| async { Ok(self.promptly(send(request())).await??.bytes().await?.into()) }).await
    }

    /// Gives the export that there already is of that checkpoint in that format, unless it has failed.
    pub async fn create_export(&self, job_id: &str, request: &ExportRequest) -> Result<Export> {
        fetch(|| self.jobs_request(Method::POST, &[job_id, "exports"]).json(request)).await
    }

    pub async fn export(&self, job_id: &str, id: &str) -> Result<Export> {
        fetch(|| self.jobs_request(Method::GET, &[job_id, "exports", id])).await
    }

    pub(crate) fn jobs_request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        self.request(method, &[&["v1", "fine_tuning", "jobs"], path].concat())
    }
}
