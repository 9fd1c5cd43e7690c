//! Following a job's event stream across broken connections and restarts of the server.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::{self, BoxStream};
use luthier_spec::wire::Event;
use reqwest::Method;
use tokio::time::{Instant, sleep, timeout};

use crate::{Client, Error, Lines, Result, lines, retrying, send};

/// The server sends a comment every 15 seconds, so a longer silence is a dead connection.
const SILENCE: Duration = Duration::from_secs(45);
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
const LONGEST_OUTAGE: Duration = Duration::from_secs(300);

impl Client {
    /// Every event of the job once and in order, from the first until the job ends. It gives up, with an error, when
    /// the server has been gone for five minutes.
    pub fn follow(&self, job_id: &str) -> BoxStream<'static, Result<Event>> {
        let follower = Follower { client: self.clone(), job_id: job_id.to_owned(), last: None, lines: None };
        stream::try_unfold(follower, Follower::next_event).boxed()
    }
}

struct Follower {
    client: Client,
    job_id: String,
    last: Option<Event>,
    lines: Option<Lines>,
}

impl Follower {
    async fn next_event(mut self) -> Result<Option<(Event, Self)>> {
        loop {
            let mut lines = match self.lines.take() {
                Some(lines) => lines,
                None => connect(&self.client, &self.job_id, self.last.as_ref()).await?,
            };
            match timeout(SILENCE, lines.next()).await {
                Ok(Some(Ok(line))) => {
                    self.lines = Some(lines);
                    // The server writes each event on one line. The codec also gives up a last line that was cut
                    // short; the reconnection that follows gets it whole.
                    match line.strip_prefix("data:").map(serde_json::from_str::<Event>) {
                        Some(Ok(event)) => return Ok(Some((event.clone(), Self { last: Some(event), ..self }))),
                        Some(Err(error)) if !error.is_eof() => return Err(Error::Protocol(error.to_string())),
                        _ => {}
                    }
                }
                // A server that shuts down also ends its streams, so the last event tells whether the job has ended.
                Ok(None) if self.last.as_ref().and_then(Event::status).is_some_and(|status| status.is_terminal()) => {
                    return Ok(None);
                }
                _ => sleep(RECONNECT_DELAY).await,
            }
        }
    }
}

async fn connect(client: &Client, job_id: &str, last: Option<&Event>) -> Result<Lines> {
    let attempt = || async {
        let request = client.jobs_request(Method::GET, &[job_id, "events", "stream"]);
        client.promptly(send(request.header("last-event-id", last.map_or("", |last| &last.id)))).await?
    };
    // A server that never answered is more likely a wrong URL than an outage.
    let deadline = Instant::now() + if last.is_some() { LONGEST_OUTAGE } else { Duration::ZERO };
    let response = loop {
        match retrying(attempt).await {
            Err(error) if error.is_transient() && Instant::now() < deadline => {}
            settled => break settled?,
        }
    };
    Ok(lines(response))
}
