//! Keys, projects and workers.

use luthier_spec::wire::{ApiKey, Deleted, Me, NewApiKey, NewProject, Project, ProjectChange, Worker};
use reqwest::Method;
use serde_json::json;

use crate::{Client, Result, fetch, list_all};

impl Client {
    pub async fn me(&self) -> Result<Me> {
        fetch(|| self.request(Method::GET, &["v1", "me"])).await
    }

    /// Of the caller's project, or for an admin of the one with this id or name.
    pub async fn keys(&self, project: Option<&str>) -> Result<Vec<ApiKey>> {
        list_all(|| self.request(Method::GET, &["v1", "keys"]).query(&[("project", project)])).await
    }

    pub async fn create_key(&self, key: &NewApiKey) -> Result<ApiKey> {
        self.call(Method::POST, &["v1", "keys"], Some(&json!(key))).await
    }

    pub async fn delete_key(&self, id: &str) -> Result<Deleted> {
        fetch(|| self.request(Method::DELETE, &["v1", "keys", id])).await
    }

    pub async fn projects(&self) -> Result<Vec<Project>> {
        list_all(|| self.request(Method::GET, &["v1", "projects"])).await
    }

    pub async fn project(&self, id_or_name: &str) -> Result<Project> {
        fetch(|| self.request(Method::GET, &["v1", "projects", id_or_name])).await
    }

    pub async fn create_project(&self, project: &NewProject) -> Result<Project> {
        self.call(Method::POST, &["v1", "projects"], Some(&json!(project))).await
    }

    pub async fn change_project(&self, id_or_name: &str, change: &ProjectChange) -> Result<Project> {
        fetch(|| self.request(Method::POST, &["v1", "projects", id_or_name]).json(change)).await
    }

    pub async fn workers(&self) -> Result<Vec<Worker>> {
        list_all(|| self.request(Method::GET, &["v1", "workers"])).await
    }
}
