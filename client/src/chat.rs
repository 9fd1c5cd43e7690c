//! Trying a model.

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use luthier_spec::chat::{ChatChunk, ChatRequest, Model, StreamOptions};
use luthier_spec::wire::ErrorBody;
use reqwest::Method;

use crate::{Client, Error, Lines, Result, fetch, lines, send};

impl Client {
    /// By any name that a chat takes.
    pub async fn model(&self, name: &str) -> Result<Model> {
        fetch(|| self.request(Method::GET, &["v1", "models", name])).await
    }

    /// The last chunk has the usage. A stream that is cut short ends with an error.
    pub async fn chat_stream(&self, request: &ChatRequest) -> Result<BoxStream<'static, Result<ChatChunk>>> {
        let stream_options = Some(StreamOptions { include_usage: Some(true) });
        let request = ChatRequest { stream: Some(true), stream_options, ..request.clone() };
        let response = send(self.request(Method::POST, &["v1", "chat", "completions"]).json(&request)).await?;
        Ok(stream::try_unfold((self.clone(), lines(response)), next_chunk).boxed())
    }
}

async fn next_chunk((client, mut lines): (Client, Lines)) -> Result<Option<(ChatChunk, (Client, Lines))>> {
    while let Some(line) = lines.try_next().await.map_err(|error| client.lost(error))? {
        let Some(data) = line.strip_prefix("data:").map(str::trim) else { continue };
        if data == "[DONE]" {
            return Ok(None);
        }
        if let Ok(ErrorBody { error }) = serde_json::from_str(data) {
            return Err(Error::Api { status: 200, detail: Box::new(error) });
        }
        let chunk = serde_json::from_str(data).map_err(|error| Error::Protocol(error.to_string()))?;
        return Ok(Some((chunk, (client, lines))));
    }
    Err(client.lost("the answer was cut short"))
}
