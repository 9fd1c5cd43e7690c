//! Ends the replies that are still streaming when their key is revoked, on whichever server that was done.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use axum::body::{Body, HttpBody};
use futures::{StreamExt, stream};
use luthier_db::Db;
use tokio_util::sync::CancellationToken;

/// By key id, the token that the key's open replies hold.
#[derive(Default)]
pub(crate) struct OpenReplies(Mutex<HashMap<String, Weak<CancellationToken>>>);

impl OpenReplies {
    /// A body that is cut ends in an error, so that no client takes it for whole.
    pub fn guard(&self, key_id: String, body: Body) -> Body {
        if body.size_hint().exact().is_some() {
            return body;
        }
        let revoked = self.token(key_id);
        let chunks = body.into_data_stream().take_until(CancellationToken::clone(&revoked).cancelled_owned());
        let cut = std::iter::once_with(move || revoked.is_cancelled().then(|| axum::Error::new("the key is revoked")));
        Body::from_stream(chunks.chain(stream::iter(cut.flatten().map(Err))))
    }

    pub async fn cut_revoked(&self, db: &Db) -> luthier_db::Result<()> {
        let in_use: Vec<_> = {
            let mut tokens = self.lock();
            tokens.retain(|_, token| token.strong_count() > 0);
            tokens.keys().cloned().collect()
        };
        if !in_use.is_empty() {
            for key_id in db.revoked_keys(&in_use).await? {
                self.token(key_id).cancel();
            }
        }
        Ok(())
    }

    fn token(&self, key_id: String) -> Arc<CancellationToken> {
        let mut tokens = self.lock();
        let slot = tokens.entry(key_id).or_default();
        let token = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&token);
        token
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Weak<CancellationToken>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
