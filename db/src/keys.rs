//! API keys, of which only hashes are stored, and the servers' shared secrets.

use chrono::{DateTime, Utc};
use luthier_spec::wire::ApiKey;
use sha2::{Digest, Sha256};

use crate::{Db, Paging, Result, ids, projects};

/// Who a request comes from.
#[derive(Clone, Debug)]
pub struct Caller {
    pub key_id: String,
    pub project: String,
    pub admin: bool,
}

struct Row {
    id: String,
    project_id: String,
    name: String,
    admin: bool,
    redacted: Option<String>,
    created_at: DateTime<Utc>,
    last_used_at: Option<DateTime<Utc>>,
}

impl From<Row> for ApiKey {
    fn from(row: Row) -> Self {
        Self {
            id: row.id,
            object: "api_key".into(),
            created_at: row.created_at.timestamp(),
            name: row.name,
            project: row.project_id,
            admin: row.admin,
            redacted_value: row.redacted,
            last_used_at: row.last_used_at.map(|time| time.timestamp()),
            secret: None,
        }
    }
}

impl Db {
    /// Gives the project a key from a server's configuration, in place of any that it has by this name.
    pub async fn set_key(&self, project: &str, name: &str, key: &str, admin: bool) -> Result<()> {
        let mut tx = self.pool.begin().await?;
        projects::lock(&mut tx, project).await?;
        sqlx::query!(
            "DELETE FROM api_keys WHERE project_id = $1 AND name = $2 AND sha256 <> $3",
            project,
            name,
            &hash(key),
        )
        .execute(&mut *tx)
        .await?;
        sqlx::query!(
            "INSERT INTO api_keys (id, project_id, name, sha256, admin) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (sha256) DO NOTHING",
            ids::fresh("key-"),
            project,
            name,
            &hash(key),
            admin,
        )
        .execute(&mut *tx)
        .await?;
        Ok(tx.commit().await?)
    }

    /// `key` is long and random, so its last four characters can be kept to recognise it by.
    pub async fn create_key(&self, project: &str, name: &str, key: &str, admin: bool) -> Result<ApiKey> {
        let query = sqlx::query_as!(
            Row,
            "INSERT INTO api_keys (id, project_id, name, sha256, admin, redacted) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (project_id, name) DO NOTHING
             RETURNING id, project_id, name, admin, redacted, created_at, last_used_at",
            ids::fresh("key-"),
            project,
            name,
            &hash(key),
            admin,
            format!("{}...{}", &key[..3], &key[key.len() - 4..]),
        );
        let created = query.fetch_optional(&self.pool).await?;
        Ok(created.ok_or_else(|| projects::name_taken("The project has a key", name))?.into())
    }

    /// Of any project.
    pub async fn key(&self, id: &str) -> Result<Option<ApiKey>> {
        let query = sqlx::query_as!(
            Row,
            "SELECT id, project_id, name, admin, redacted, created_at, last_used_at FROM api_keys WHERE id = $1",
            id,
        );
        Ok(query.fetch_optional(&self.pool).await?.map(ApiKey::from))
    }

    /// Newest first.
    pub async fn keys(&self, project: &str, with_admin_keys: bool, paging: Paging<'_>) -> Result<Vec<ApiKey>> {
        let query = sqlx::query_as!(
            Row,
            "SELECT id, project_id, name, admin, redacted, created_at, last_used_at FROM api_keys
             WHERE project_id = $1 AND ($2 OR NOT admin) AND id < $3 ORDER BY id DESC LIMIT $4",
            project,
            with_admin_keys,
            paging.below(),
            i64::from(paging.limit),
        );
        Ok(query.fetch_all(&self.pool).await?.into_iter().map(ApiKey::from).collect())
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        sqlx::query!("DELETE FROM api_keys WHERE id = $1", id).execute(&self.pool).await?;
        Ok(())
    }

    /// Those of the keys' ids that have been revoked.
    pub async fn revoked_keys(&self, ids: &[String]) -> Result<Vec<String>> {
        let query = sqlx::query_scalar!(
            r#"SELECT used AS "id!" FROM unnest($1::text[]) AS used
               WHERE NOT EXISTS (SELECT FROM api_keys WHERE id = used)"#,
            ids,
        );
        Ok(query.fetch_all(&self.pool).await?)
    }

    pub async fn authenticate(&self, key: &str) -> Result<Option<Caller>> {
        let query = sqlx::query!(
            "SELECT id, project_id, admin, last_used_at > now() - interval '1 minute' AS noted
             FROM api_keys WHERE sha256 = $1",
            &hash(key),
        );
        let Some(key) = query.fetch_optional(&self.pool).await? else { return Ok(None) };
        if key.noted != Some(true) {
            // A database that is too full to note this must still let its users in to delete something.
            let note = sqlx::query!("UPDATE api_keys SET last_used_at = now() WHERE id = $1", key.id);
            if let Err(error) = note.execute(&self.pool).await {
                tracing::debug!(%error, "a key's use was not noted");
            }
        }
        Ok(Some(Caller { key_id: key.id, project: key.project_id, admin: key.admin }))
    }

    /// Random bytes that are made on the first call with this name, and are the same for every process after it.
    pub async fn secret(&self, name: &str) -> Result<Vec<u8>> {
        let query = sqlx::query_scalar!(
            "INSERT INTO secrets (name, value) VALUES ($1, $2)
             ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING value",
            name,
            &rand::random::<[u8; 32]>(),
        );
        Ok(query.fetch_one(&self.pool).await?)
    }
}

fn hash(key: &str) -> [u8; 32] {
    Sha256::digest(key).into()
}
