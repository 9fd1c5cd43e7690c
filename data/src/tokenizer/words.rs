//! Remembers each word's tokens, which makes tokenizing several times as fast.
//!
//! Text can be cut before a space, and its parts tokenized alone with exactly the same result, if no token can span
//! the cut. Byte-level split patterns never join a visible character to a space after it. SentencePiece-style BPE
//! has no pattern, but its vocabulary shows the few characters that it does join so.

use std::sync::{Mutex, PoisonError};

use ahash::{AHashMap, AHashSet};
use serde_json::{Value, json};
use tokenizers::pre_tokenizers::split::SplitPattern;
use tokenizers::{ModelWrapper, NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::Token;
use super::sentencepiece::SPACE;

const LLAMA_3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const QWEN_PATTERN: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const MAX_WORD_BYTES: usize = 96;
const MAX_WORDS: usize = 100_000;

type Words = AHashMap<Box<str>, Vec<Token>>;

pub struct WordCache {
    /// The characters that some token joins to a space after them.
    joined: AHashSet<char>,
    /// For tokenizers that treat a text's start apart: a letter to put before any later word.
    lead: Option<char>,
    /// Texts' first words, and later ones. A pair for each thread of the pool, so the locks are not contended.
    shards: Vec<Mutex<[Words; 2]>>,
}

impl WordCache {
    /// None unless cutting at spaces is known to be exact for this tokenizer.
    pub fn for_tokenizer(tokenizer: &Tokenizer) -> Option<Self> {
        let byte_level = matches!(tokenizer.get_normalizer(), None | Some(NormalizerWrapper::NFC(_)))
            && tokenizer.get_pre_tokenizer().is_some_and(splits_before_spaces);
        let mut joined = AHashSet::new();
        for token in tokenizer.get_added_vocabulary().get_added_tokens_decoder().values() {
            if token.single_word && token.content.starts_with(' ') {
                return None;
            }
            joined.extend(before_spaces(&token.content));
            // The space after an added token may be swallowed by it, or count as the start of a text.
            joined.extend(token.content.chars().last().filter(|_| token.rstrip || !byte_level));
        }
        let mut lead = None;
        if !byte_level {
            joined.extend(joined_by_pieces(tokenizer)?);
            lead = Some(('a'..='z').find(|letter| !joined.contains(letter))?);
        }
        Some(Self { joined, lead, shards: (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect() })
    }

    pub fn encode(
        &self,
        text: &str,
        encode: impl Fn(&str) -> tokenizers::Result<Vec<Token>>,
    ) -> tokenizers::Result<Vec<Token>> {
        let shard = &self.shards[rayon::current_thread_index().unwrap_or(0) % self.shards.len()];
        let mut shard = shard.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tokens = Vec::with_capacity(text.len() / 3);
        let mut offset = 0;
        for word in self.words(text) {
            let lead = self.lead.filter(|_| offset > 0);
            let known = &mut shard[usize::from(lead.is_some())];
            let moved = |token: &Token| Token { id: token.id, start: token.start + offset, end: token.end + offset };
            if let Some(found) = known.get(word) {
                tokens.extend(found.iter().map(moved));
            } else {
                let found = match lead {
                    None => encode(word)?,
                    Some(lead) => {
                        let after_lead = encode(&format!("{lead}{word}"))?.into_iter().filter(|token| token.start > 0);
                        after_lead
                            .map(|Token { id, start, end }| Token { id, start: start - 1, end: end - 1 })
                            .collect()
                    }
                };
                tokens.extend(found.iter().map(moved));
                if known.len() == MAX_WORDS {
                    known.clear();
                }
                if word.len() <= MAX_WORD_BYTES {
                    known.insert(word.into(), found);
                }
            }
            offset += word.len() as u32;
        }
        Ok(tokens)
    }

    /// Cuts before each space that follows a visible character which no token joins to it.
    fn words<'a>(&'a self, mut text: &'a str) -> impl Iterator<Item = &'a str> {
        let ends_word = |last: char| !last.is_whitespace() && !self.joined.contains(&last);
        std::iter::from_fn(move || {
            let mut spaces = text.bytes().enumerate().filter(|(_, byte)| *byte == b' ').map(|(at, _)| at);
            let cut = spaces.find(|&at| text[..at].ends_with(ends_word)).unwrap_or(text.len());
            let word;
            (word, text) = text.split_at(cut);
            (!word.is_empty()).then_some(word)
        })
    }
}

fn before_spaces(token: &str) -> impl Iterator<Item = char> {
    token.match_indices([' ', SPACE]).filter_map(|(at, _)| token[..at].chars().next_back())
}

fn splits_before_spaces(step: &PreTokenizerWrapper) -> bool {
    use PreTokenizerWrapper::{ByteLevel, Digits, Sequence, Split};
    match step {
        ByteLevel(bytes) => bytes.use_regex && !bytes.add_prefix_space,
        Sequence(steps) => match steps.as_ref() {
            [Digits(_), last] => splits_before_spaces(last),
            [Split(split), ByteLevel(bytes)] => {
                matches!(&split.pattern, SplitPattern::Regex(pattern) if [LLAMA_3_PATTERN, QWEN_PATTERN].contains(&&**pattern))
                    && split.behavior == SplitDelimiterBehavior::Isolated
                    && !bytes.add_prefix_space
            }
            _ => false,
        },
        _ => false,
    }
}

/// None unless the tokenizer is plain BPE over text whose spaces are all that has been rewritten.
fn joined_by_pieces(tokenizer: &Tokenizer) -> Option<Vec<char>> {
    let ModelWrapper::BPE(bpe) = tokenizer.get_model() else { return None };
    let vocab = bpe.get_vocab();
    // A character that is dropped would let its neighbours merge.
    let keeps_all = bpe.unk_token.is_some() || (bpe.byte_fallback && vocab.contains_key("<0xFF>"));
    let plain = !bpe.ignore_merges
        && bpe.dropout.is_none()
        && [&bpe.continuing_subword_prefix, &bpe.end_of_word_suffix].into_iter().flatten().all(String::is_empty)
        && vocab.contains_key(&SPACE.to_string())
        && !vocab.keys().any(|piece| piece.contains(SPACE) && piece.contains("<0x"));
    let steps = [steps(json!(tokenizer.get_normalizer())), steps(json!(tokenizer.get_pre_tokenizer()))].concat();
    let escapes = |step: &Value| {
        (step["type"] == "Metaspace" && step["replacement"] == "▁")
            || (step["pattern"]["String"] == " " && step["content"] == "▁")
    };
    // Once spaces are escaped, splitting at them does nothing.
    let after_escape = |step: &Value| step["type"] == "Split" && step["pattern"]["String"] == " ";
    let at_start = |step: &Value| step["type"] == "Prepend" || step["pattern"]["Regex"] == r"\A▁";
    let escaped = steps.iter().position(escapes)?;
    let harmless = |(at, step)| escapes(step) || at_start(step) || (at > escaped && after_escape(step));
    let exact = keeps_all && plain && steps.iter().enumerate().all(harmless);
    exact.then(|| vocab.keys().flat_map(|piece| before_spaces(piece)).collect())
}

/// A normalizer's or pre-tokenizer's steps in order.
fn steps(described: Value) -> Vec<Value> {
    match described.get("normalizers").or(described.get("pretokenizers")).and_then(Value::as_array) {
        Some(parts) => parts.iter().cloned().flat_map(steps).collect(),
        None => Vec::from_iter(Some(described).filter(|step| !step.is_null())),
    }
}
