//! A model's tokenizer, loaded so that it gives the ids that transformers gives.

mod class;
mod config;
mod sentencepiece;
mod words;

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use aho_corasick::{AhoCorasick, MatchKind};
use luthier_spec::Finding;
use serde_json::{Map, Value};
use tokenizers::PostProcessorWrapper;

use config::{CONFIG_FILE, Files, token_ids};
use words::WordCache;

pub use config::named_tokens;

const TOKENIZER_FILE: &str = "tokenizer.json";
const GENERATION_FILE: &str = "generation_config.json";
/// In an exported config: the adapter was trained with `chat_template: none`, which no template can express.
pub const JOINS_MESSAGES: &str = "joins_messages";

/// A token, and the bytes of the text that it stands for.
#[derive(Clone, Copy)]
pub struct Token {
    pub id: u32,
    pub start: u32,
    pub end: u32,
}

pub struct Tokenizer {
    /// Has no post-processor, which would move offsets. `prefix` stands in for it.
    inner: tokenizers::Tokenizer,
    post_processor: Option<PostProcessorWrapper>,
    words: Option<WordCache>,
    special: AhoCorasick,
    stops: AhoCorasick,
    /// tokenizer_config.json, with the named special tokens as plain strings.
    pub config: Map<String, Value>,
    generation: Map<String, Value>,
    /// What the tokenizer puts before a bare text: BOS, or nothing.
    pub prefix: Vec<u32>,
    pub eos: u32,
    /// The tokens at which the model's files say that generation stops.
    pub stop_ids: Vec<u32>,
    /// Of all the files that were read.
    pub digest: String,
}

impl Tokenizer {
    pub fn open(model_dir: &Path) -> Result<Self, Finding> {
        Self::load(model_dir).map_err(|error| {
            let remedy = "Use a model with a valid tokenizer.json, tokenizer.model, or vocab.json and merges.txt.";
            let message = format!("The model's tokenizer cannot be loaded: {error}");
            Finding::error("invalid_tokenizer", message, remedy).param("model")
        })
    }

    fn load(model_dir: &Path) -> tokenizers::Result<Self> {
        let mut files = Files::new(model_dir);
        let (mut inner, config) = class::load(&mut files)?;
        let probe = inner.encode("a", true)?;
        let added = probe.get_sequence_ids().iter().take_while(|sequence| sequence.is_none()).count();
        let prefix = probe.get_ids()[..added].to_vec();
        let post_processor = inner.get_post_processor().cloned();
        inner.with_post_processor(None::<PostProcessorWrapper>);

        let eos = config.get("eos_token").and_then(|token| inner.token_to_id(token.as_str()?));
        let eos = eos.ok_or(format!("{CONFIG_FILE} names no eos_token"))?;
        let generation = files.object(GENERATION_FILE)?;
        let stop_ids: Vec<u32> = token_ids(generation.get("eos_token_id")).chain([eos]).collect();
        let stops = stop_ids.iter().filter_map(|&id| inner.id_to_token(id));
        let special = inner.get_added_tokens_decoder().into_values().filter(|token| token.special);
        Ok(Self {
            words: WordCache::for_tokenizer(&inner),
            special: searcher(special.map(|token| token.content))?,
            stops: searcher(stops)?,
            inner,
            post_processor,
            config,
            generation,
            prefix,
            eos,
            stop_ids,
            digest: files.digest(),
        })
    }

    /// Adds no tokens of its own.
    pub fn encode(&self, text: &str) -> Result<Vec<Token>, Finding> {
        let encode = |text: &str| {
            let encoding = self.inner.encode(text, false)?;
            let token = |(&id, &(start, end))| Token { id, start: start as u32, end: end as u32 };
            Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
        };
        match &self.words {
            Some(words) => words.encode(text, encode),
            None => encode(text),
        }
        .map_err(tokenizer_failed)
    }

    pub fn decode(&self, ids: &[u32]) -> Result<String, Finding> {
        self.inner.decode(ids, false).map_err(tokenizer_failed)
    }

    pub fn token_text(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    pub fn added_ids(&self) -> impl Iterator<Item = u32> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().keys().copied()
    }

    /// Where `text` spells a special token.
    pub fn special_tokens<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
        self.special.find_iter(text).map(|found| found.range())
    }

    /// The first token in `text` at which the model's files say that generation stops.
    pub fn first_stop(&self, text: &str) -> Option<Range<usize>> {
        self.stops.find(text).map(|found| found.range())
    }

    pub fn export_stops(&self, to: &Path, stop_ids: &[u32]) -> io::Result<()> {
        let mut generation = self.generation.clone();
        generation.insert("eos_token_id".into(), stop_ids.into());
        fs::write(to.join(GENERATION_FILE), serde_json::to_vec_pretty(&generation)?)
    }

    pub fn export(&self, to: &Path, chat_template: Option<Value>) -> io::Result<()> {
        let mut config = self.config.clone();
        config.shift_remove("chat_template");
        config.shift_remove(JOINS_MESSAGES);
        match chat_template {
            Some(template) => config.insert("chat_template".into(), template),
            None => config.insert(JOINS_MESSAGES.into(), true.into()),
        };
        fs::write(to.join(CONFIG_FILE), serde_json::to_vec_pretty(&config)?)?;
        let mut whole = self.inner.clone();
        whole.with_post_processor(self.post_processor.clone());
        whole.save(to.join(TOKENIZER_FILE), false).map_err(io::Error::other)
    }
}

fn tokenizer_failed(error: tokenizers::Error) -> Finding {
    Finding::error("tokenizer_failed", format!("The tokenizer failed: {error}"), "Check the model's tokenizer.json.")
}

fn searcher(tokens: impl Iterator<Item = String>) -> tokenizers::Result<AhoCorasick> {
    Ok(AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(tokens)?)
}
