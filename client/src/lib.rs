//! The API's Rust client. It waits out short outages, and repeats only requests that are safe to repeat.

mod access;
mod chat;
mod error;
mod follow;
mod jobs;
mod transfer;

use std::io;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use luthier_spec::wire::Page;
use reqwest::{RequestBuilder, Response, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

pub use error::Error;
pub use jobs::JobFilter;
pub use reqwest::Method;

pub type Result<T> = std::result::Result<T, Error>;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Of a request whose body and reply are small.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_DELAYS: [Duration; 3] = [Duration::from_millis(100), Duration::from_millis(400), Duration::from_secs(1)];
/// What every list allows.
const PAGE: usize = 100;

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// Without `/v1`.
    base: Url,
    key: String,
}

impl Client {
    /// `base_url` may end in `/v1`, as OpenAI's SDK wants it.
    pub fn new(base_url: &str, key: &str) -> Result<Self> {
        let base = Url::parse(base_url.trim_end_matches('/').trim_end_matches("/v1")).ok();
        let base = base.filter(|url| matches!(url.scheme(), "http" | "https"));
        let base = base.ok_or_else(|| Error::InvalidUrl(base_url.to_owned()))?;
        let mut http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT);
        // A proxy for the internet cannot reach this machine's own server, and must not see its key.
        if matches!(base.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            http = http.no_proxy();
        }
        Ok(Self { http: http.build()?, base, key: key.to_owned() })
    }

    /// Succeeds if the server, its database and its storage answer now.
    pub async fn ready(&self) -> Result<()> {
        send(self.request(Method::GET, &["readyz"]).timeout(REQUEST_TIMEOUT)).await.map(drop)
    }

    /// Any route, with the key. Each part of `path` is escaped, so an id cannot name another route.
    pub fn request(&self, method: Method, path: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(path);
        self.http.request(method, url).bearer_auth(&self.key)
    }

    /// Any route that takes and gives JSON. It is sent once, and waits as long as the server does.
    pub async fn call<T: DeserializeOwned>(&self, method: Method, path: &[&str], body: Option<&Value>) -> Result<T> {
        let request = body.into_iter().fold(self.request(method, path), RequestBuilder::json);
        Ok(send(request).await?.json().await?)
    }

    /// Bounds one wait within a reply that may take any time as a whole.
    async fn promptly<T>(&self, wait: impl Future<Output = T>) -> Result<T> {
        tokio::time::timeout(REQUEST_TIMEOUT, wait).await.map_err(|_| self.lost("the reply stalled"))
    }

    fn lost(&self, cause: impl ToString) -> Error {
        Error::Unreachable { server: self.base.to_string(), cause: cause.to_string() }
    }
}

/// A request that is safe to repeat.
async fn fetch<T: DeserializeOwned>(request: impl Fn() -> RequestBuilder) -> Result<T> {
    retrying(|| async { Ok(send(request().timeout(REQUEST_TIMEOUT)).await?.json().await?) }).await
}

/// The first `most` items of a list, in pages of `page`.
async fn list<T: DeserializeOwned>(request: impl Fn() -> RequestBuilder, page: usize, most: usize) -> Result<Vec<T>> {
    let (mut all, mut after) = (Vec::new(), None::<String>);
    while all.len() < most {
        let limit = page.min(most - all.len());
        let page: Page<T> = fetch(|| request().query(&[("after", &after)]).query(&[("limit", limit)])).await?;
        all.extend(page.data);
        if !page.has_more {
            break;
        }
        after = page.last_id;
    }
    Ok(all)
}

async fn list_all<T: DeserializeOwned>(request: impl Fn() -> RequestBuilder) -> Result<Vec<T>> {
    list(request, PAGE, usize::MAX).await
}

async fn retrying<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    for delay in RETRY_DELAYS {
        match attempt().await {
            Err(error) if error.is_transient() => tokio::time::sleep(delay).await,
            settled => return settled,
        }
    }
    attempt().await
}

async fn send(request: RequestBuilder) -> Result<Response> {
    let response = request.send().await?;
    if response.status().is_success() { Ok(response) } else { Err(Error::from_reply(response).await) }
}

type Lines = BoxStream<'static, io::Result<String>>;

fn lines(response: Response) -> Lines {
    let body = StreamReader::new(response.bytes_stream().map_err(io::Error::other));
    FramedRead::new(body, LinesCodec::new()).map_err(io::Error::other).boxed()
}
