//! Files that arrive in parts. Each part is an object of its own until the upload is completed.

use std::collections::HashMap;
use std::time::Duration;

use luthier_spec::wire::{self, UploadPart};

use crate::garbage::{self, GarbageKind, STRAGGLERS};
use crate::{Db, NewUpload, Result, decode, ids, uploads};

/// OpenAI allows an hour, which is short for gigabytes on a slow line.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The size and hash of a part's object.
pub struct Part {
    pub bytes: u64,
    pub sha256: String,
}

impl Db {
    pub async fn begin_multipart(&self, project: &str, upload: &wire::NewUpload) -> Result<wire::Upload> {
        let id = ids::fresh("upload_");
        let mut tx = self.pool.begin().await?;
        sqlx::query!(
            "INSERT INTO multipart_uploads (id, project_id, filename, purpose, bytes, expires_at)
             VALUES ($1, $2, $3, $4, $5, now() + make_interval(secs => $6))",
            id,
            project,
            upload.filename,
            upload.purpose,
            upload.bytes as i64,
            LIFETIME.as_secs_f64(),
        )
        .execute(&mut *tx)
        .await?;
        garbage::note(&mut *tx, project, GarbageKind::Parts, &id, &[LIFETIME, LIFETIME + STRAGGLERS]).await?;
        tx.commit().await?;
        Ok(self.multipart(project, &id).await?.ok_or(sqlx::Error::RowNotFound)?)
    }

    pub async fn multipart(&self, project: &str, id: &str) -> Result<Option<wire::Upload>> {
        let query = sqlx::query!(
            r#"SELECT filename, purpose, bytes, file_id, created_at, expires_at,
                      CASE WHEN status = 'pending' AND expires_at <= now() THEN 'expired' ELSE status END AS "status!"
               FROM multipart_uploads WHERE project_id = $1 AND id = $2"#,
            project,
            id,
        );
        let Some(row) = query.fetch_optional(&self.pool).await? else { return Ok(None) };
        let file = match &row.file_id {
            Some(file_id) => self.upload(project, file_id).await?.filter(|file| !file.deleted),
            None => None,
        };
        Ok(Some(wire::Upload {
            id: id.to_owned(),
            object: "upload".into(),
            created_at: row.created_at.timestamp(),
            expires_at: row.expires_at.timestamp(),
            bytes: row.bytes as u64,
            filename: row.filename,
            purpose: row.purpose,
            status: decode(row.status)?,
            file: file.map(Into::into),
        }))
    }

    /// `None` if the upload is no longer pending. The caller has checked whose it is.
    pub async fn record_part(&self, upload_id: &str, id: &str, part: &Part) -> Result<Option<UploadPart>> {
        let query = sqlx::query_scalar!(
            r#"INSERT INTO upload_parts (id, upload_id, bytes, sha256)
               SELECT $2, id, $3, $4 FROM multipart_uploads WHERE id = $1 AND status = 'pending' AND expires_at > now()
               RETURNING now() AS "now!""#,
            upload_id,
            id,
            part.bytes as i64,
            part.sha256,
        );
        Ok(query.fetch_optional(&self.pool).await?.map(|now| UploadPart {
            id: id.to_owned(),
            object: "upload.part".into(),
            created_at: now.timestamp(),
            upload_id: upload_id.to_owned(),
        }))
    }

    /// By their ids. The caller has checked whose upload it is.
    pub async fn parts(&self, upload_id: &str) -> Result<HashMap<String, Part>> {
        let query = sqlx::query!("SELECT id, bytes, sha256 FROM upload_parts WHERE upload_id = $1", upload_id);
        let rows = query.fetch_all(&self.pool).await?.into_iter();
        Ok(rows.map(|row| (row.id, Part { bytes: row.bytes as u64, sha256: row.sha256 })).collect())
    }

    /// Completes a pending upload with `file`, or cancels it without one. False if it is no longer pending.
    pub async fn close_multipart(&self, project: &str, id: &str, file: Option<NewUpload<'_>>) -> Result<bool> {
        let mut tx = self.pool.begin().await?;
        let close = sqlx::query!(
            "UPDATE multipart_uploads
             SET file_id = $3, status = CASE WHEN $3::text IS NULL THEN 'cancelled' ELSE 'completed' END
             WHERE project_id = $1 AND id = $2 AND status = 'pending' AND expires_at > now()",
            project,
            id,
            file.as_ref().map(|file| file.id),
        );
        if close.execute(&mut *tx).await?.rows_affected() == 0 {
            return Ok(false);
        }
        if let Some(file) = file {
            uploads::record(&mut tx, project, file).await?;
        }
        garbage::note(&mut *tx, project, GarbageKind::Parts, id, &[Duration::ZERO]).await?;
        tx.commit().await?;
        Ok(true)
    }
}
