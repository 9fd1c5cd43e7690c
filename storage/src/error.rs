use std::io;

use luthier_spec::Finding;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The user's to fix. Trying again does not help.
    #[error(transparent)]
    Refused(Box<Finding>),
    #[error("{0} is missing from storage")]
    Missing(String),
    #[error("{0} is damaged in storage: it does not match its checksum")]
    Damaged(String),
    /// The store or the Hub failed to answer, and may answer later.
    #[error("{0}")]
    Unavailable(String),
    /// The store has no room, until somebody frees some.
    #[error("the storage is full: {0}")]
    Full(String),
    #[error(transparent)]
    Io(io::Error),
}

impl From<Finding> for Error {
    fn from(finding: Finding) -> Self {
        Self::Refused(Box::new(finding))
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        match error {
            object_store::Error::NotFound { path, .. } => Self::Missing(path),
            other => Self::store_failure(&other),
        }
    }
}

impl Error {
    /// Users read this in their jobs' events, so it holds the root cause alone. Paths and URLs go to the log.
    pub(crate) fn store_failure(error: &(dyn std::error::Error + 'static)) -> Self {
        tracing::warn!("storage failed: {}", without_body(error));
        let root = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
        let kind = root.downcast_ref().map(io::Error::kind);
        // object_store keeps a bucket's status code only in the text.
        if matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
            || error.to_string().contains("507 Insufficient Storage")
        {
            return Self::Full(without_body(root));
        }
        Self::Unavailable(format!("storage failed: {}", without_body(root)))
    }
}

/// Of a bucket's XML reply, keeps only the code. The rest may repeat the request's session token or key id.
fn without_body(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    let Some((head, body)) = text.split_once('<') else { return text };
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
    format!("{head}{}", code.unwrap_or_default())
}

/// Byte streams carry `io::Error`s; these two conversions let an `Error` pass through one unchanged.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Io(error) => error,
            other => Self::other(other),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buckets_refusal_is_told_by_its_code_alone() {
        let reply = "400 Bad Request: <Error><Code>ExpiredToken</Code><Token-0>secret</Token-0></Error>";
        let error = Error::from(object_store::Error::Generic { store: "S3", source: reply.into() });
        assert_eq!(error.to_string(), "storage failed: 400 Bad Request: ExpiredToken");
    }
}
