//! Projects, and what their jobs may reach.

use std::path::Path;

use chrono::{DateTime, Utc};
use luthier_spec::wire::{NewProject, Project, ProjectChange};
use luthier_spec::{Finding, JobSpec};
use sqlx::PgConnection;

use crate::{Db, Paging, Result, decode, ids};

/// The operator's own project, which holds the server's key.
pub const DEFAULT_PROJECT: &str = "default";

/// What a project may read outside Luthier. It has no `Debug`, so that the token reaches no log.
#[derive(Clone)]
pub struct Grants {
    pub roots: Vec<String>,
    pub hub_token: Option<String>,
    /// The default project, which has the process's Hub token unless it has its own.
    pub operator: bool,
}

impl Grants {
    /// An admin key may name any folder as the model, since it could as well add the root.
    pub fn allow_model_folder(&mut self, model: &str) {
        if Path::new(model).is_absolute() {
            self.roots.push(model.to_owned());
        }
    }
}

struct Row {
    id: String,
    name: String,
    created_at: DateTime<Utc>,
    roots: Vec<String>,
    has_hub_token: bool,
}

/// A query for [`Row`]s, from the text before and after their columns.
macro_rules! project_rows {
    ($before:literal, $after:literal, $($argument:tt)*) => {
        sqlx::query_as!(
            Row,
            $before + r#" id, name, created_at, roots, hub_token IS NOT NULL AS "has_hub_token!" "# + $after,
            $($argument)*
        )
    };
}

impl From<Row> for Project {
    fn from(Row { id, name, created_at, roots, has_hub_token }: Row) -> Self {
        Self { id, object: "project".into(), created_at: created_at.timestamp(), name, roots, has_hub_token }
    }
}

impl Db {
    /// The id of the project of this name, which is created if there is none.
    pub async fn ensure_project(&self, name: &str) -> Result<String> {
        let query = sqlx::query_scalar!(
            "INSERT INTO projects (id, name) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id",
            ids::project(),
            name,
        );
        Ok(query.fetch_one(&self.pool).await?)
    }

    pub async fn create_project(&self, project: &NewProject) -> Result<Project> {
        let query = project_rows!(
            "INSERT INTO projects (id, name, roots, hub_token) VALUES ($1, $2, $3, nullif($4, ''))
             ON CONFLICT (name) DO NOTHING RETURNING",
            "",
            ids::project(),
            project.name,
            &project.roots,
            project.hub_token,
        );
        let created = query.fetch_optional(&self.pool).await?;
        Ok(created.ok_or_else(|| name_taken("There is a project", &project.name))?.into())
    }

    /// By its id or its name.
    pub async fn project(&self, project: &str) -> Result<Option<Project>> {
        let query = project_rows!("SELECT", "FROM projects WHERE id = $1 OR name = $1", project);
        Ok(query.fetch_optional(&self.pool).await?.map(Project::from))
    }

    /// Newest first.
    pub async fn projects(&self, paging: Paging<'_>) -> Result<Vec<Project>> {
        let query = project_rows!(
            "SELECT",
            "FROM projects WHERE id < $1 ORDER BY id DESC LIMIT $2",
            paging.below(),
            i64::from(paging.limit),
        );
        Ok(query.fetch_all(&self.pool).await?.into_iter().map(Project::from).collect())
    }

    /// By its id or its name.
    pub async fn change_project(&self, project: &str, change: &ProjectChange) -> Result<Option<Project>> {
        let query = project_rows!(
            "UPDATE projects SET roots = coalesce($2, roots), hub_token = nullif(coalesce($3, hub_token), '')
             WHERE id = $1 OR name = $1 RETURNING",
            "",
            project,
            change.roots.as_deref(),
            change.hub_token,
        );
        Ok(query.fetch_optional(&self.pool).await?.map(Project::from))
    }

    pub async fn grants(&self, project: &str) -> Result<Grants> {
        let query = sqlx::query_as!(
            Grants,
            r#"SELECT roots, hub_token, name = $2 AS "operator!" FROM projects WHERE id = $1"#,
            project,
            DEFAULT_PROJECT,
        );
        Ok(query.fetch_one(&self.pool).await?)
    }

    /// Its project's, and its model's folder if an admin key created it.
    pub async fn job_grants(&self, job_id: &str) -> Result<Grants> {
        let job = sqlx::query!("SELECT project_id, by_admin, spec FROM jobs WHERE id = $1", job_id);
        let gone = || Finding::error("job_not_found", format!("The job {job_id} has been deleted"), "");
        let job = job.fetch_optional(&self.pool).await?.ok_or_else(gone)?;
        let mut grants = self.grants(&job.project_id).await?;
        if job.by_admin {
            grants.allow_model_folder(&decode::<JobSpec>(job.spec)?.model);
        }
        Ok(grants)
    }
}

/// Makes the transaction take turns with the project's others that do so. Lock a job's row before this, never after.
pub(crate) async fn lock(tx: &mut PgConnection, project: &str) -> Result<()> {
    sqlx::query!("SELECT id FROM projects WHERE id = $1 FOR NO KEY UPDATE", project).fetch_one(tx).await?;
    Ok(())
}

pub(crate) fn name_taken(subject: &str, name: &str) -> Finding {
    Finding::error("name_taken", format!("{subject} named {name:?} already"), "Choose another name.").param("name")
}
