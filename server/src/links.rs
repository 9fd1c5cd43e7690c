//! Download links. A link's token is `KEY_ID.EXPIRY.SIGNATURE`, signed with a secret that all servers share.

use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use axum::http::header::HOST;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode, Uri};
use hmac::{Hmac, KeyInit, Mac};
use luthier_db::{Caller, Db};
use luthier_spec::Finding;
use sha2::Sha256;

use crate::error::{ApiError, ApiResult};
use crate::{Config, StartError};

pub(crate) struct Links {
    keyed: Hmac<Sha256>,
    lifetime: Duration,
    public_url: Option<String>,
    listening_on: SocketAddr,
}

impl Links {
    pub async fn new(db: &Db, config: &Config, listening_on: SocketAddr) -> Result<Self, StartError> {
        if let Some(url) = &config.public_url
            && !url.parse::<Uri>().is_ok_and(|url| matches!(url.scheme_str(), Some("http" | "https")))
        {
            return Err(StartError::InvalidPublicUrl(url.clone()));
        }
        let secret = db.secret("download links").await?;
        Ok(Self {
            keyed: Hmac::new_from_slice(&secret).expect("HMAC takes a key of any length"),
            lifetime: config.link_lifetime,
            public_url: config.public_url.as_deref().map(|url| url.trim_end_matches('/').to_owned()),
            listening_on,
        })
    }

    /// A link to the checkpoint or export `id`, for the client that sent `headers`.
    pub fn sign(&self, headers: &HeaderMap, caller: &Caller, id: &str, file_name: &str) -> String {
        let claim = format!("{}.{}", caller.key_id, unix_time().saturating_add(self.lifetime).as_secs());
        let signature = hex::encode(self.mac(&claim, id).finalize().into_bytes());
        format!("{}/downloads/{id}/{file_name}?token={claim}.{signature}", self.origin(headers))
    }

    /// The project of the key that the token was signed for.
    pub async fn verify(&self, db: &Db, id: &str, token: &str) -> ApiResult<String> {
        let signed = token.rsplit_once('.').and_then(|(claim, signature)| {
            let bytes = hex::decode(signature).ok().filter(|bytes| hex::encode(bytes) == signature)?;
            self.mac(claim, id).verify_slice(&bytes).ok()?;
            let (key_id, expiry) = claim.split_once('.')?;
            Some((key_id, Duration::from_secs(expiry.parse().ok()?)))
        });
        let (code, message) = match signed {
            Some((key_id, expiry)) if unix_time() < expiry => match db.key(key_id).await? {
                Some(key) => return Ok(key.project),
                None => ("link_expired", "The key that the download link was made for has been revoked"),
            },
            Some(_) => ("link_expired", "The download link has expired"),
            None => ("invalid_link", "The download link is incomplete or altered"),
        };
        let finding = Finding::error(code, message, "List the job's checkpoints or exports again for a new link.");
        Err(ApiError::new(StatusCode::FORBIDDEN, finding))
    }

    fn mac(&self, claim: &str, id: &str) -> Hmac<Sha256> {
        // The length keeps bytes from being moved from one part to the other.
        self.keyed.clone().chain_update(format!("{} {claim}{id}", claim.len()))
    }

    fn origin(&self, headers: &HeaderMap) -> String {
        self.public_url.clone().unwrap_or_else(|| {
            let secure = headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
            let host = headers.get(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
            let host = host.map_or_else(|| self.listening_on.to_string(), |host| host.to_string());
            format!("{}://{host}", if secure { "https" } else { "http" })
        })
    }
}

fn unix_time() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
