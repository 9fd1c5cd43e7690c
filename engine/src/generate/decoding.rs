//! An answer in the making, apart from the device: it says which tokens the model must read, and takes the logits.

use luthier_data::{Chat, TextStream};
use luthier_spec::Finding;
use luthier_spec::chat::FinishReason;

use super::Sampling;
use super::text::Text;

/// A long prompt is read in pieces, between which other answers can go on.
const PROMPT_PIECE: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    pub text: String,
    pub finish_reason: FinishReason,
    pub prompt_tokens: usize,
    /// With the token that ended the turn.
    pub completion_tokens: usize,
}

pub(crate) struct Decoding {
    /// The prompt, then the answer so far.
    tokens: Vec<u32>,
    prompt_tokens: usize,
    /// How many of the tokens the model has read.
    read: usize,
    /// The most tokens of prompt and answer together.
    pub limit: usize,
    sampling: Sampling,
    stream: TextStream,
    text: Text,
}

/// Refuses a prompt that leaves no room for an answer.
pub(crate) fn check_prompt(tokens: usize, context: usize) -> Result<(), Finding> {
    if tokens == 0 {
        return Err(Finding::error("empty_prompt", "the prompt has no tokens", "Give it some text."));
    }
    if tokens >= context {
        let message = format!("the prompt has {tokens} tokens, and with its answer must fit in {context}");
        return Err(Finding::error("context_length_exceeded", message, "Shorten the prompt."));
    }
    Ok(())
}

impl Decoding {
    pub fn new(prompt: Vec<u32>, sampling: &Sampling, context: usize) -> Result<Self, Finding> {
        check_prompt(prompt.len(), context).map_err(|finding| finding.param("messages"))?;
        Ok(Self {
            prompt_tokens: prompt.len(),
            limit: prompt.len().saturating_add(sampling.max_tokens.unwrap_or(usize::MAX).max(1)).min(context),
            tokens: prompt,
            read: 0,
            sampling: sampling.clone(),
            stream: TextStream::default(),
            text: Text::new(&sampling.stop),
        })
    }

    /// Whether the model has read nothing yet.
    pub fn begins(&self) -> bool {
        self.read == 0
    }

    pub fn answer(&self) -> &[u32] {
        &self.tokens[self.prompt_tokens..]
    }

    /// The tokens for the model to read next.
    pub fn input(&self) -> &[u32] {
        &self.tokens[self.read..self.tokens.len().min(self.read + PROMPT_PIECE)]
    }

    /// Takes the finite logits after `input`. `on_text` hears of any new text, and ends the answer by returning false.
    pub fn take(
        &mut self,
        logits: &[f32],
        chat: &Chat,
        on_text: &mut dyn FnMut(&str) -> bool,
    ) -> Result<Option<Completion>, Finding> {
        self.read += self.input().len();
        if self.read < self.tokens.len() {
            return Ok(None);
        }
        let token = self.sampling.choose(logits, self.tokens.len());
        self.tokens.push(token);
        let (ends_turn, is_full) = (chat.stop_tokens().contains(&token), self.tokens.len() == self.limit);
        let mut added = if ends_turn { String::new() } else { self.stream.push(chat, token)? };
        if ends_turn || is_full {
            added += &self.stream.finish(chat)?;
        }
        let stopped = self.text.push(&added) || ends_turn;
        let piece = self.text.release(stopped || is_full);
        let declined = !piece.is_empty() && !on_text(piece);
        Ok((stopped || is_full || declined).then(|| Completion {
            text: self.text.whole.clone(),
            finish_reason: if stopped || declined { FinishReason::Stop } else { FinishReason::Length },
            prompt_tokens: self.prompt_tokens,
            completion_tokens: self.answer().len(),
        }))
    }
}
