//! A SentencePiece model as a tokenizer of the `tokenizers` library, converted as transformers converts it.

use prost::Message;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::unigram::Unigram;
use tokenizers::normalizers::{Precompiled, Sequence};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::class::{Class, flag, step};
use super::config::Config;

/// How SentencePiece writes a space.
pub const SPACE: char = '▁';

// Kinds of piece.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
// Kinds of model.
const UNIGRAM: i32 = 1;

/// The fields of sentencepiece_model.proto that decide how text is split.
#[derive(Message)]
struct Model {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = "2")]
    trainer: Trainer,
    #[prost(message, required, tag = "3")]
    normalizer: Normalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, tag = "3", default = "1")]
    kind: i32,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, tag = "3", default = "1")]
    kind: i32,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(int32, tag = "40")]
    unk_id: i32,
    #[prost(int32, tag = "41", default = "1")]
    bos_id: i32,
    #[prost(int32, tag = "42", default = "2")]
    eos_id: i32,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes = "vec", tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, tag = "3", default = "true")]
    add_dummy_prefix: bool,
    #[prost(bool, tag = "4", default = "true")]
    remove_extra_whitespaces: bool,
    #[prost(bool, tag = "5", default = "true")]
    escape_whitespaces: bool,
}

/// Gives the tokenizer and the pieces that are matched whole. Names the special tokens that `config` does not.
pub fn build(
    bytes: &[u8],
    class: Class,
    config: &mut Config,
    listed: &[(u32, AddedToken)],
) -> Result<(Tokenizer, Vec<AddedToken>)> {
    let mut model = Model::decode(bytes)?;
    if model.pieces.is_empty() {
        return Err("it has no pieces".into());
    }
    let Trainer { unk_id, bos_id, eos_id, .. } = model.trainer;
    for (name, id) in [("unk_token", unk_id), ("bos_token", bos_id), ("eos_token", eos_id)] {
        if let Some(piece) = model.piece(id) {
            config.entry(name).or_insert(piece.into());
        }
    }
    let by_class = matches!(class, Class::Llama | Class::Gemma);
    let (mut tokenizer, dummy_prefix) = if by_class {
        (model.by_class(class)?, class == Class::Llama && flag(config, "add_prefix_space") != Some(false))
    } else {
        model.rename_placeholders(listed);
        (model.by_own_rules(flag(config, "legacy") != Some(false))?, model.normalizer.add_dummy_prefix)
    };
    let mut decoders = vec![replace("String", "▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    decoders.extend(dummy_prefix.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
    tokenizer.with_decoder(step::<DecoderWrapper>(json!({"type": "Sequence", "decoders": decoders}))?);

    let whole = model.pieces.iter().filter(|piece| piece.kind == CONTROL || (by_class && piece.kind == USER_DEFINED));
    Ok((tokenizer, whole.map(|piece| AddedToken::from(&piece.text, piece.kind == CONTROL).normalized(false)).collect()))
}

fn replace(kind: &str, pattern: &str, content: &str) -> Value {
    json!({"type": "Replace", "pattern": {kind: pattern}, "content": content})
}

impl Model {
    fn piece(&self, id: i32) -> Option<&str> {
        Some(&self.pieces.get(usize::try_from(id).ok()?)?.text)
    }

    fn vocab(&self, pieces: impl Fn(&Piece) -> bool) -> Vocab {
        let chosen = self.pieces.iter().zip(0..).filter(|(piece, _)| pieces(piece));
        chosen.map(|(piece, id)| (piece.text.clone(), id)).collect()
    }

    /// These two classes ignore the model's own settings, and rank merges by id. `class::follow` does the rest.
    fn by_class(&self, class: Class) -> Result<Tokenizer> {
        let vocab = self.vocab(|_| true);
        let merges = merges(self.pieces.iter(), &vocab);
        let mut bpe = BPE::builder().vocab_and_merges(vocab, merges).fuse_unk(true).byte_fallback(true);
        if let Some(unknown) = self.piece(self.trainer.unk_id).filter(|_| class == Class::Gemma) {
            bpe = bpe.unk_token(unknown.to_owned());
        }
        let mut tokenizer = Tokenizer::new(bpe.build()?);
        tokenizer.with_normalizer(step::<NormalizerWrapper>(replace("String", " ", "▁"))?)?;
        Ok(tokenizer)
    }

    /// A config may give a reserved piece a new name.
    fn rename_placeholders(&mut self, listed: &[(u32, AddedToken)]) {
        let taken = self.vocab(|_| true);
        for (id, token) in listed.iter().filter(|(_, token)| !taken.contains_key(&token.content)) {
            if let Some(piece) = self.pieces.get_mut(*id as usize) {
                piece.text.clone_from(&token.content);
            }
        }
    }

    /// Splits as SentencePiece itself does. `legacy` gives the text after every added token a dummy prefix.
    fn by_own_rules(&self, legacy: bool) -> Result<Tokenizer> {
        let Self { pieces, trainer, normalizer } = self;
        let mut whole: Vec<&Piece> = pieces.iter().filter(|piece| piece.kind == USER_DEFINED).collect();
        whole.sort_by_key(|piece| std::cmp::Reverse(piece.text.len()));
        let mut tokenizer = if trainer.kind == UNIGRAM {
            let scores = pieces.iter().map(|piece| (piece.text.clone(), f64::from(piece.score))).collect();
            Tokenizer::new(Unigram::from(scores, trainer.unk_id.try_into().ok(), trainer.byte_fallback)?)
        } else {
            let mut ranked: Vec<&Piece> = pieces.iter().filter(|piece| piece.kind == NORMAL).collect();
            ranked.sort_by(|a, b| b.score.total_cmp(&a.score));
            let merges = merges(ranked.into_iter(), &self.vocab(|piece| piece.kind == NORMAL));
            let bpe = BPE::builder().vocab_and_merges(self.vocab(|_| true), merges).ignore_merges(!whole.is_empty());
            let unknown = self.piece(trainer.unk_id).ok_or("it has no piece for unknown text")?;
            Tokenizer::new(bpe.unk_token(unknown.into()).fuse_unk(true).byte_fallback(trainer.byte_fallback).build()?)
        };

        let mut steps: Vec<NormalizerWrapper> = Vec::new();
        if !normalizer.precompiled_charsmap.is_empty() {
            steps.push(Precompiled::from(&normalizer.precompiled_charsmap)?.into());
        }
        for (wanted, description) in [
            (normalizer.remove_extra_whitespaces, replace("Regex", r"\A +| +\z", "")),
            (normalizer.remove_extra_whitespaces, replace("Regex", " {2,}", " ")),
            (normalizer.escape_whitespaces, replace("String", " ", "▁")),
            // Metaspace adds no prefix to a text that starts with a space, and SentencePiece does.
            (normalizer.add_dummy_prefix && legacy, replace("Regex", r"\A▁", "▁▁")),
        ] {
            steps.extend(step(description)?.filter(|_| wanted));
        }
        tokenizer.with_normalizer(Some(Sequence::new(steps)))?;

        let mut splits = Vec::new();
        if normalizer.add_dummy_prefix {
            let scheme = if legacy { "always" } else { "first" };
            splits.push(json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}));
        }
        if !whole.is_empty() {
            let escaped = |piece: &&Piece| piece.text.chars().map(|c| format!(r"\x{{{:x}}}", c as u32)).collect();
            let pattern = whole.iter().map(escaped).collect::<Vec<String>>().join("|");
            splits
                .push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
        }
        tokenizer
            .with_pre_tokenizer(step::<PreTokenizerWrapper>(json!({"type": "Sequence", "pretokenizers": splits}))?);
        Ok(tokenizer)
    }
}

/// SentencePiece stores no merges: they are all the ways to cut each piece into two of `parts`.
fn merges<'a>(ranked: impl Iterator<Item = &'a Piece>, parts: &Vocab) -> Merges {
    let cuts = ranked.flat_map(|piece| piece.text.char_indices().skip(1).map(|(at, _)| piece.text.split_at(at)));
    let known = cuts.filter(|(left, right)| parts.contains_key(*left) && parts.contains_key(*right));
    known.map(|(left, right)| (left.to_owned(), right.to_owned())).collect()
}
