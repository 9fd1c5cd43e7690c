//! A model's tokenizer with its chat template: all that lies between messages and token ids.

use std::io;
use std::path::Path;

use chrono::NaiveDate;
use luthier_spec::{DataSpec, Finding};
use serde_json::Value;

use crate::conversation::{Conversation, Message, Role};
use crate::shape;
use crate::template::Template;
use crate::tokenizer::{Token, Tokenizer};

/// Bytes that have made no character within this many tokens never will.
const MAX_PENDING_TOKENS: usize = 16;

pub struct Chat {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) template: Template,
    stop_tokens: Vec<u32>,
}

impl Chat {
    /// Opens a model's folder, or an adapter's. `date` is what templates read as today.
    pub fn open(folder: &Path, spec: &DataSpec, date: NaiveDate) -> Result<Self, Finding> {
        let tokenizer = Tokenizer::open(folder)?;
        let template = Template::open(folder, &tokenizer, spec, date)?;
        let mut chat = Self { stop_tokens: tokenizer.stop_ids.clone(), tokenizer, template };
        chat.stop_tokens.extend(chat.end_of_turn());
        chat.stop_tokens.sort_unstable();
        chat.stop_tokens.dedup();
        Ok(chat)
    }

    /// The tokens that come before the answer to a list of OpenAI's messages.
    pub fn prompt(&self, messages: &Value, tools: Option<&Value>) -> Result<Vec<u32>, Finding> {
        let found = self.tokenizer.encode(&self.render_with(messages, tools)?)?;
        Ok(self.opening(&found).iter().copied().chain(found.iter().map(|token| token.id)).collect())
    }

    /// The text that [`Self::prompt`] tokenizes.
    pub fn render(&self, messages: &Value) -> Result<String, Finding> {
        self.render_with(messages, None)
    }

    fn render_with(&self, messages: &Value, tools: Option<&Value>) -> Result<String, Finding> {
        self.template.prompt(shape::request(messages, tools)?, &self.tokenizer)
    }

    /// BOS if the tokenizer adds one and the text does not spell it, then the text.
    pub fn text_prompt(&self, text: &str) -> Result<Vec<u32>, Finding> {
        let mut ids: Vec<u32> = self.tokenizer.encode(text)?.iter().map(|token| token.id).collect();
        if !ids.starts_with(&self.tokenizer.prefix) {
            ids.splice(..0, self.tokenizer.prefix.iter().copied());
        }
        Ok(ids)
    }

    /// The tokens that end an answer: those that the model's files name, and the one that the template writes.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String, Finding> {
        self.tokenizer.decode(ids)
    }

    /// Writes the tokenizer's files into an existing folder, with this template and the tokens that stop it.
    pub fn save(&self, to: &Path) -> io::Result<()> {
        self.tokenizer.export_stops(to, &self.stop_tokens)?;
        self.template.export(&self.tokenizer, to)
    }

    /// What goes before a rendered conversation. Templates write their own BOS, but `chat_template: none` does not.
    pub(crate) fn opening(&self, found: &[Token]) -> &[u32] {
        let prefix = &self.tokenizer.prefix;
        let lacks_it = self.template.is_joined() && found.first().map(|token| &token.id) != prefix.first();
        if lacks_it { prefix } else { &[] }
    }

    fn end_of_turn(&self) -> Option<u32> {
        let messages = vec![Message::new(Role::User, "Which river?"), Message::new(Role::Assistant, "The Nile")];
        let exchange = Conversation { messages, tools: Vec::new() };
        let rendered = self.template.render(exchange, &self.tokenizer, &mut Vec::new()).ok()?;
        let answer = rendered.answers.last().filter(|answer| answer.terminated)?;
        Some(self.tokenizer.encode(&rendered.text[..answer.bytes.end]).ok()?.last()?.id)
    }
}

/// Turns tokens into text as they come.
#[derive(Default)]
pub struct TextStream {
    /// The tokens shown last, then those not yet shown. Decoders treat a text's first token apart, hence the former.
    window: Vec<u32>,
    shown_tokens: usize,
    /// What `window[..shown_tokens]` decodes to.
    shown: String,
}

impl TextStream {
    /// The text that this token adds. It is empty while a character is incomplete.
    pub fn push(&mut self, chat: &Chat, id: u32) -> Result<String, Finding> {
        self.window.push(id);
        let text = chat.decode(&self.window)?;
        if text.ends_with(char::REPLACEMENT_CHARACTER) && self.window.len() - self.shown_tokens < MAX_PENDING_TOKENS {
            return Ok(String::new());
        }
        self.show(chat, &text)
    }

    /// What is still held back when no token is to follow.
    pub fn finish(&mut self, chat: &Chat) -> Result<String, Finding> {
        self.show(chat, &chat.decode(&self.window)?)
    }

    /// `text` is what the whole window decodes to.
    fn show(&mut self, chat: &Chat, text: &str) -> Result<String, Finding> {
        self.window.drain(..self.shown_tokens);
        let alone = chat.decode(&self.window)?;
        // A stray byte spoils the bytes before it too, but those have been shown.
        let added = text.strip_prefix(&self.shown).unwrap_or(&alone).to_owned();
        (self.shown_tokens, self.shown) = (self.window.len(), alone);
        Ok(added)
    }
}
