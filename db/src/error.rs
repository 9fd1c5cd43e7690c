use luthier_spec::Finding;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The lease has ended, or the job has gone to another worker. Nothing was written.
    #[error("the lease on the job is gone")]
    LeaseLost,
    /// The user asked for something that cannot be done.
    #[error(transparent)]
    Refused(Box<Finding>),
    #[error("cannot connect to Postgres: {0}. Check DATABASE_URL, and that the server is running")]
    Connect(sqlx::Error),
    #[error("the database failed: {0}")]
    Query(sqlx::Error),
    #[error("the database cannot be migrated: {0}")]
    Migration(sqlx::migrate::MigrateError),
    #[error("the database holds a value that this version cannot read: {0}")]
    Unreadable(serde_json::Error),
    #[error("the private Postgres cannot start: {0}")]
    Private(std::io::Error),
}

impl Error {
    /// Whether Postgres has run out of disk.
    pub fn is_full(&self) -> bool {
        matches!(self, Self::Query(sqlx::Error::Database(error)) if error.code().is_some_and(|code| code == "53100"))
    }

    /// Whether this is an outage, after which the same call may succeed.
    pub fn is_transient(&self) -> bool {
        // SQLSTATE classes: connection, transaction state and rollback, resources, operator, system.
        const PASSING: [&str; 6] = ["08", "25", "40", "53", "57", "58"];
        let (Self::Connect(error) | Self::Query(error)) = self else { return false };
        match error {
            sqlx::Error::Database(error) => {
                error.code().is_some_and(|code| PASSING.iter().any(|class| code.starts_with(class)))
            }
            sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_) | sqlx::Error::PoolTimedOut => true,
            _ => false,
        }
    }
}

// Written out because `#[from]` also makes the cause a source, and a chain would then print it twice.
impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::Query(error)
    }
}

impl From<sqlx::migrate::MigrateError> for Error {
    fn from(error: sqlx::migrate::MigrateError) -> Self {
        Self::Migration(error)
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error)
    }
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Self {
        Self::Refused(Box::new(finding))
    }
}
