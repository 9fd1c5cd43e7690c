//! One row to its tokens and loss mask.

mod stream;

use std::collections::HashSet;
use std::path::Path;

use chrono::NaiveDate;
use luthier_spec::{Finding, InvalidRows, JobSpec, TrainOn};
use serde_json::json;

use crate::chat::Chat;
use crate::conversation::{Conversation, Role};
use crate::dataset::{Dataset, Tokens};
use crate::length::Length;
use crate::read::Row;
use crate::report::{invalid_row, quote};
use crate::shape::{Example, Shapes};
use crate::template::Rendered;

#[derive(Clone, Copy, Debug)]
pub struct ModelLimits {
    pub embedding_rows: usize,
    pub context: usize,
    /// Whether `max_seq_len` may pass the context, as ALiBi allows.
    pub extrapolates: bool,
}

impl ModelLimits {
    /// For checking the data of a job whose model cannot be read.
    pub const UNKNOWN: Self = Self { embedding_rows: usize::MAX, context: usize::MAX, extrapolates: true };
}

/// A model's tokenizer and chat template, with a job's data settings.
pub struct Encoder {
    chat: Chat,
    shapes: Shapes,
    length: Length,
    train_on: TrainOn,
    invalid_rows: InvalidRows,
    embedding_rows: usize,
    /// All that decides a file's tokens, but for the length limit.
    settings: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Conversation,
    Tokens,
}

struct Encoded {
    kind: Kind,
    /// None for a row that is left out, two for a pair, and several for a text that is split.
    sequences: Vec<Tokens>,
    /// Whether the row passed the length limit.
    overlong: bool,
}

impl Encoder {
    /// `date` is what templates read as today. A job keeps one, so that its tokens never change.
    pub fn open(model_dir: &Path, spec: &JobSpec, limits: ModelLimits, date: NaiveDate) -> Result<Self, Finding> {
        let length = Length::new(spec, limits)?;
        let shapes = Shapes::new(spec, date)?;
        let chat = Chat::open(model_dir, &spec.data, date)?;
        let model = json!([chat.tokenizer.digest, chat.template.sources(), limits.embedding_rows]);
        Ok(Self {
            settings: json!([model, spec.data, spec.method, length.block, date]).to_string(),
            train_on: spec.data.train_on,
            chat,
            shapes,
            length,
            invalid_rows: spec.data.invalid_rows,
            embedding_rows: limits.embedding_rows,
        })
    }

    pub fn chat(&self) -> &Chat {
        &self.chat
    }

    /// The added tokens, such as the template's control tokens, that a dataset's conversations hold.
    pub fn template_tokens(&self, dataset: &Dataset) -> Vec<(u32, String)> {
        let named = |&id: &u32| Some((id, self.chat.tokenizer.token_text(id)?));
        dataset.facts.template_tokens.iter().filter_map(named).collect()
    }

    fn encode_row(&self, row: Row, notes: &mut Vec<Finding>) -> Result<Encoded, Finding> {
        let example = self.shapes.recognise(row.into_fields()?, notes)?;
        if self.length.block.is_some() && !matches!(example, Example::Text(_)) {
            let remedy = "Remove data.concatenate: rows are never padded, so joining them would gain nothing.";
            let message = "Only raw text can be concatenated, and this row is not raw text";
            return Err(Finding::error("concatenate_needs_text", message, remedy).param("data.concatenate"));
        }
        let (kind, mut sequences) = match example {
            Example::Text(text) if text.trim().is_empty() => {
                let remedy = "Nothing is lost, unless these rows should hold text.";
                notes.push(Finding::warning("blank_rows", "The row's text is blank, so it is passed over", remedy));
                (Kind::Text, Vec::new())
            }
            Example::Text(text) => (Kind::Text, vec![self.encode_text(&text)?]),
            Example::Tokens(tokens) => (Kind::Tokens, vec![tokens]),
            Example::Conversation(turns) => (Kind::Conversation, vec![self.encode_conversation(turns, notes)?]),
            Example::TextPair([chosen, rejected]) => {
                let mut sides = [self.encode_text(&chosen)?, self.encode_text(&rejected)?];
                let prompt = shared_tokens(&sides).min(sides[0].ids.len() - 1);
                sides.iter_mut().for_each(|side| side.trained[..prompt].fill(false));
                (Kind::Text, pair(sides, notes))
            }
            Example::Pair([chosen, rejected]) => {
                let sides = [self.encode_conversation(chosen, notes)?, self.encode_conversation(rejected, notes)?];
                // The sides share their prompt, whose warnings count once.
                let mut codes = HashSet::new();
                notes.retain(|note| codes.insert(note.code.clone()));
                (Kind::Conversation, pair(sides, notes))
            }
        };
        for tokens in &mut sequences {
            tokens.trim(usize::MAX);
            if tokens.ids.is_empty() {
                let message = "No token of the row would be trained";
                return Err(invalid_row("nothing_to_train", message, "Give it an answer or a label that carries loss"));
            }
            self.check_embedding(&tokens.ids)?;
        }
        let overlong = self.length.block.is_none() && sequences.iter().any(|side| side.ids.len() > self.length.limit);
        if overlong {
            sequences = self.length.fit(sequences, kind == Kind::Text && !self.shapes.pairs, notes)?;
        }
        Ok(Encoded { kind, sequences, overlong })
    }

    /// BOS if the tokenizer adds one, the text, and EOS. A text that spells either out does not get it twice.
    fn encode_text(&self, text: &str) -> Result<Tokens, Finding> {
        let mut ids = self.chat.text_prompt(text)?;
        if ids.last() != Some(&self.chat.tokenizer.eos) {
            ids.push(self.chat.tokenizer.eos);
        }
        Ok(Tokens::all_trained(ids))
    }

    /// Tokenizes the text once, as inference would, and masks by position. A token that is partly answer is trained.
    fn encode_conversation(&self, conversation: Conversation, notes: &mut Vec<Finding>) -> Result<Tokens, Finding> {
        let Chat { tokenizer, template, .. } = &self.chat;
        let all = self.train_on == TrainOn::All;
        let ends_in_answer = conversation.messages.last().is_some_and(|message| message.role == Role::Assistant);
        if !ends_in_answer && !all {
            let message = "The messages after the row's last answer are not trained";
            notes.push(Finding::warning("unanswered_message", message, "Add the missing answer, or remove them."));
        }
        notes.extend(self.spelled_special_token(&conversation));
        let Rendered { text, answers } = template.render(conversation, tokenizer, notes)?;

        let last = answers.iter().rfind(|answer| all || answer.weighted).filter(|_| ends_in_answer || !all);
        let end = last.map_or(text.len(), |answer| answer.bytes.end);
        let needs_eos = last.filter(|answer| !answer.terminated);
        let found = tokenizer.encode(if needs_eos.is_some() { &text[..end] } else { &text })?;

        let mut tokens = Tokens::default();
        self.chat.opening(&found).iter().for_each(|&id| tokens.push(id, false));
        let mut ahead = answers.iter().peekable();
        for token in found.iter().take_while(|token| (token.start as usize) < end) {
            while ahead.next_if(|answer| answer.bytes.end <= token.start as usize).is_some() {}
            let answer = ahead.peek().filter(|answer| answer.bytes.start < token.end as usize);
            tokens.push(token.id, answer.map_or(all, |answer| answer.weighted));
        }
        if let Some(answer) = needs_eos.filter(|_| tokens.ids.last() != Some(&tokenizer.eos)) {
            tokens.push(tokenizer.eos, answer.weighted);
        }
        Ok(tokens)
    }

    fn spelled_special_token(&self, conversation: &Conversation) -> Option<Finding> {
        let mut texts = conversation.messages.iter().map(|message| &message.content);
        let token = texts.find_map(|text| self.chat.tokenizer.special_tokens(text).next().map(|token| &text[token]))?;
        let message = format!("A message holds {}, which the model reads as a control token", quote(token));
        let remedy = "Remove it, unless that is meant: the template writes the control tokens.";
        Some(Finding::warning("special_token_in_message", message, remedy))
    }

    fn check_embedding(&self, ids: &[u32]) -> Result<(), Finding> {
        let Some(&id) = ids.iter().find(|&&id| id as usize >= self.embedding_rows) else { return Ok(()) };
        let name = self.chat.tokenizer.token_text(id).map(|text| format!(", {},", quote(&text))).unwrap_or_default();
        let message = format!("Token {id}{name} lies past the model's {} embeddings", self.embedding_rows);
        Err(invalid_row("token_past_embedding", message, "Remove it from the data, or use a model that has it"))
    }
}

fn shared_tokens([a, b]: &[Tokens; 2]) -> usize {
    a.ids.iter().zip(&b.ids).take_while(|(a, b)| a == b).count()
}

/// Starts both answers at one place. A token that joins the prompt's end to one of them would move that one alone.
fn pair(mut sides: [Tokens; 2], notes: &mut Vec<Finding>) -> Vec<Tokens> {
    if sides[0].ids == sides[1].ids {
        let message = "The chosen and the rejected answer are the same, so the pair teaches nothing";
        notes.push(Finding::warning("identical_answers", message, "Correct or remove such pairs."));
    }
    if let [Some(a), Some(b)] = sides.each_ref().map(|side| side.trained.iter().position(|&trained| trained)) {
        let prompt = shared_tokens(&sides).min(a).min(b);
        sides[0].trained[prompt..a].fill(true);
        sides[1].trained[prompt..b].fill(true);
    }
    sides.into()
}
