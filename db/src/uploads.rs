//! Uploaded files. Their bytes are in object storage.

use chrono::{DateTime, Utc};
use luthier_spec::{Finding, wire};
use sqlx::PgConnection;

use crate::garbage::{self, GarbageKind, STRAGGLERS};
use crate::{Db, Paging, Result, ids, projects};

#[derive(Clone, Debug)]
pub struct Upload {
    pub id: String,
    pub filename: String,
    pub purpose: String,
    /// The object's key in storage.
    pub key: String,
    pub bytes: u64,
    pub sha256: String,
    pub created_at: DateTime<Utc>,
    /// Deleted by its user, and kept only for jobs that have yet to copy it.
    pub deleted: bool,
}

pub struct NewUpload<'a> {
    /// From [`Db::expect_upload`].
    pub id: &'a str,
    pub filename: &'a str,
    pub purpose: &'a str,
    pub key: &'a str,
    pub bytes: u64,
    pub sha256: &'a str,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct UploadFilter<'a> {
    pub purpose: Option<&'a str>,
    pub oldest_first: bool,
}

struct Row {
    id: String,
    filename: String,
    purpose: String,
    key: String,
    bytes: i64,
    sha256: String,
    created_at: DateTime<Utc>,
    deleted: bool,
}

impl From<Row> for Upload {
    fn from(Row { id, filename, purpose, key, bytes, sha256, created_at, deleted }: Row) -> Self {
        Self { id, filename, purpose, key, bytes: bytes as u64, sha256, created_at, deleted }
    }
}

impl From<Upload> for wire::File {
    fn from(Upload { id, filename, purpose, bytes, sha256, created_at, .. }: Upload) -> Self {
        let (object, status) = ("file".into(), "processed".into());
        Self { id, object, created_at: created_at.timestamp(), bytes, filename, purpose, status, sha256 }
    }
}

impl Db {
    /// The id for a file that is about to be stored. Its object is swept unless it is recorded within a day.
    pub async fn expect_upload(&self, project: &str) -> Result<String> {
        let id = ids::fresh("file-");
        garbage::note(&self.pool, project, GarbageKind::File, &id, &[STRAGGLERS]).await?;
        Ok(id)
    }

    pub async fn record_upload(&self, project: &str, upload: NewUpload<'_>) -> Result<Upload> {
        let mut tx = self.pool.begin().await?;
        let upload = record(&mut tx, project, upload).await?;
        tx.commit().await?;
        Ok(upload)
    }

    /// Also finds one that is [`Upload::deleted`].
    pub async fn upload(&self, project: &str, id: &str) -> Result<Option<Upload>> {
        let query = sqlx::query_as!(
            Row,
            "SELECT id, filename, purpose, key, bytes, sha256, created_at, deleted
             FROM uploads WHERE project_id = $1 AND id = $2",
            project,
            id,
        );
        Ok(query.fetch_optional(&self.pool).await?.map(Upload::from))
    }

    pub async fn uploads(&self, project: &str, filter: UploadFilter<'_>, paging: Paging<'_>) -> Result<Vec<Upload>> {
        let query = sqlx::query_as!(
            Row,
            "SELECT id, filename, purpose, key, bytes, sha256, created_at, deleted
             FROM uploads
             WHERE project_id = $1 AND NOT deleted AND ($2::text IS NULL OR purpose = $2)
               AND ($3::text IS NULL OR CASE WHEN $4 THEN id > $3 ELSE id < $3 END)
             ORDER BY CASE WHEN $4 THEN id END, id DESC LIMIT $5",
            project,
            filter.purpose,
            paging.after,
            filter.oldest_first,
            i64::from(paging.limit),
        );
        Ok(query.fetch_all(&mut *self.begin_filtering().await?).await?.into_iter().map(Upload::from).collect())
    }

    /// Hides an upload, which is swept once no job waits to copy it. False if there is none to hide.
    pub async fn delete_upload(&self, project: &str, id: &str) -> Result<bool> {
        let mut tx = self.pool.begin().await?;
        projects::lock(&mut tx, project).await?;
        let query = sqlx::query!(
            "UPDATE uploads SET deleted = true WHERE project_id = $1 AND id = $2 AND NOT deleted",
            project,
            id,
        );
        let hidden = query.execute(&mut *tx).await?.rows_affected() > 0;
        tx.commit().await?;
        Ok(hidden)
    }
}

/// Takes the object back from the sweep, and fails if that has come first.
pub(crate) async fn record(tx: &mut PgConnection, project: &str, upload: NewUpload<'_>) -> Result<Upload> {
    let query = sqlx::query_as!(
        Row,
        "WITH spared AS (DELETE FROM garbage WHERE name = $1 AND NOT taken RETURNING id)
         INSERT INTO uploads (id, project_id, filename, purpose, key, bytes, sha256)
         SELECT $1, $2, $3, $4, $5, $6, $7 FROM spared
         RETURNING id, filename, purpose, key, bytes, sha256, created_at, deleted",
        upload.id,
        project,
        upload.filename,
        upload.purpose,
        upload.key,
        upload.bytes as i64,
        upload.sha256,
    );
    let late = || Finding::error("upload_expired", "The upload took over a day", "Upload the file again.");
    Ok(query.fetch_optional(tx).await?.ok_or_else(late)?.into())
}
