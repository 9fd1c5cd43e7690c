//! Chat completions, whole and streamed.

use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use luthier_db::tasks::{End, Question, Reply};
use luthier_spec::chat::{
    ChatChunk, ChatCompletion, ChatMessage, ChatRequest, Choice, ChunkChoice, Delta, FinishReason, Usage,
};
use serde_json::{Map, Value};

use super::models;
use super::waiting::Waiting;
use crate::AppState;
use crate::auth::Auth;
use crate::error::{ApiError, ApiResult};

const ROLE: &str = "assistant";

/// Get a model's answer to a conversation. It is for trying a model: to serve one, export it.
#[utoipa::path(
    post, path = "/v1/chat/completions", tag = "models", request_body = ChatRequest,
    responses((status = OK, content((ChatCompletion = "application/json"), (ChatChunk = "text/event-stream"))))
)]
pub(super) async fn create_chat_completion(
    State(app): AppState,
    caller: Auth,
    Json(body): Json<Map<String, Value>>,
) -> ApiResult<Response> {
    let request = ChatRequest::parse(body)?;
    let (model, checkpoint) = models::find(&app, &caller, &request.model).await?;
    let streamed = request.stream == Some(true);
    let with_usage = request.stream_options.is_some_and(|options| options.include_usage == Some(true));
    let checkpoint_id = checkpoint.map(|checkpoint| checkpoint.id);
    let question = Question::Chat { job_id: model.job_id, checkpoint_id, request: Box::new(request) };
    let mut waiting = Waiting::start(&app, &caller.project, &question).await?;
    let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
    let heading = Heading { id: waiting.call.id.clone(), created, model: model.name };
    if !streamed {
        return Ok(Json(heading.whole(waiting).await?).into_response());
    }

    // The status line waits for the first words, so that a prompt that is refused gets a status that says so.
    let first = waiting.next().await?;
    let ended = first.end.is_some();
    let rest = stream::unfold((!ended).then_some(waiting), async |waiting: Option<Waiting>| {
        let mut waiting = waiting?;
        let reply = waiting.next().await;
        let goes_on = matches!(reply, Ok(Reply { end: None, .. }));
        Some((reply, goes_on.then_some(waiting)))
    });
    let opening = heading.delta(Delta { role: Some(ROLE.into()), content: Some(String::new()) }, None);
    let replies = stream::iter([Ok(first)]).chain(rest);
    let events = replies.flat_map(move |reply| stream::iter(heading.events(reply, with_usage)));
    let events = Sse::new(stream::iter([opening]).chain(events)).keep_alive(KeepAlive::default());
    // The header keeps nginx from gathering events into blocks.
    Ok(([("x-accel-buffering", "no")], events).into_response())
}

/// What a completion and each of its chunks start with.
struct Heading {
    id: String,
    created: i64,
    model: String,
}

type Frame = Result<Event, axum::Error>;

impl Heading {
    async fn whole(self, mut waiting: Waiting) -> ApiResult<ChatCompletion> {
        let mut content = String::new();
        let (finish_reason, usage) = loop {
            let Reply { text, end } = waiting.next().await?;
            content.push_str(&text);
            match end {
                None => {}
                Some(End::Answered(finish_reason, usage)) => break (finish_reason, usage),
                Some(_) => return Err(ApiError::internal("a worker's reply to a chat is not an answer")),
            }
        };
        let Self { id, created, model } = self;
        let choices = vec![Choice { index: 0, message: ChatMessage { role: ROLE.into(), content }, finish_reason }];
        Ok(ChatCompletion { id, object: "chat.completion".into(), created, model, choices, usage })
    }

    fn events(&self, reply: ApiResult<Reply>, with_usage: bool) -> Vec<Frame> {
        let Reply { text, end } = match reply {
            Ok(reply) => reply,
            Err(error) => return vec![Event::default().json_data(error.body())],
        };
        let mut events = Vec::new();
        if !text.is_empty() {
            events.push(self.delta(Delta { role: None, content: Some(text) }, None));
        }
        if let Some(End::Answered(finish_reason, usage)) = end {
            events.push(self.delta(Delta::default(), Some(finish_reason)));
            events.extend(with_usage.then(|| self.chunk(Vec::new(), Some(usage))));
            events.push(Ok(Event::default().data("[DONE]")));
        }
        events
    }

    fn delta(&self, delta: Delta, finish_reason: Option<FinishReason>) -> Frame {
        self.chunk(vec![ChunkChoice { index: 0, delta, finish_reason }], None)
    }

    fn chunk(&self, choices: Vec<ChunkChoice>, usage: Option<Usage>) -> Frame {
        let (id, model, object) = (self.id.clone(), self.model.clone(), "chat.completion.chunk".into());
        Event::default().json_data(ChatChunk { id, object, created: self.created, model, choices, usage })
    }
}
