//! The name of the object by which a process knows that its storage is this database's.

use crate::{Db, Result, ids};

pub struct StorageMark {
    pub name: String,
    /// Where it was first stored.
    pub location: String,
}

impl StorageMark {
    pub fn fresh(location: &str) -> Self {
        Self { name: ids::fresh("mark-"), location: location.to_owned() }
    }
}

impl Db {
    pub async fn storage_mark(&self) -> Result<Option<StorageMark>> {
        Ok(sqlx::query_as!(StorageMark, "SELECT name, location FROM storage_mark").fetch_optional(&self.pool).await?)
    }

    /// Records `mark` unless another process was first. Gives the one that counts.
    pub async fn record_storage_mark(&self, mark: &StorageMark) -> Result<StorageMark> {
        let query = sqlx::query_as!(
            StorageMark,
            "INSERT INTO storage_mark (name, location) VALUES ($1, $2)
             ON CONFLICT (only_row) DO UPDATE SET name = storage_mark.name RETURNING name, location",
            mark.name,
            mark.location,
        );
        Ok(query.fetch_one(&self.pool).await?)
    }
}
