//! A tokenizer in llama.cpp's terms: byte-level BPE, or SentencePiece's.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use luthier_data::Chat;
use luthier_spec::Finding;
use serde_json::{Value as Json, json};

use super::file::{Metadata, Value};
use super::modelfile::{JOINED, Turns};
use super::unsupported;
use crate::Result;
use crate::export::{TOKENIZER_CONFIG, read_json};

const LLAMA_3: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN_2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|",
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|",
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Of a piece that no merge makes.
const LOWEST_SCORE: f32 = -1e9;

#[derive(Clone, Copy)]
enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

pub struct Vocabulary {
    pub metadata: Metadata,
    /// The token that llama.cpp itself puts before a prompt.
    pub added_bos: Option<String>,
    pub stops: Vec<String>,
}

impl Vocabulary {
    /// Has exactly `rows` tokens, as the embedding does. `scratch` is a folder to make and remove.
    pub fn read(chat: &Chat, scratch: &Path, rows: usize, turns: &Turns) -> Result<Self> {
        fs::create_dir(scratch)?;
        chat.save(scratch)?;
        let (tokenizer, config) = (read_json(scratch, "tokenizer.json")?, read_json(scratch, TOKENIZER_CONFIG)?);
        fs::remove_dir_all(scratch)?;
        if tokenizer["model"]["type"] != "BPE" {
            return Err(unsupported(format!("a tokenizer of the type {}", tokenizer["model"]["type"])).into());
        }
        let tokens = tokens(&tokenizer, rows);
        let id = |text: &Json| tokens.iter().position(|(token, _)| text == token);
        let text = |id: usize| tokens.get(id).map(|(text, _)| text.clone());
        let first = chat.prompt(&json!([{"role": "user", "content": "Hello"}]), None)?.first().map(|&id| id as usize);
        let starts_special =
            first.and_then(|id| tokens.get(id)).is_some_and(|(_, kind)| matches!(kind, TokenType::Control));
        // llama.cpp has one setting for chats and for bare text.
        let before_text = chat.text_prompt("")?.first().map(|&id| id as usize);
        let added_bos = id(&config["bos_token"]).filter(|&bos| [first, before_text] == [Some(bos); 2]).and_then(text);
        let stops: Vec<String> = chat.stop_tokens().iter().filter_map(|&id| text(id as usize)).collect();

        let mut fields = if is_sentencepiece(&tokenizer) {
            sentencepiece(&tokenizer, &tokens, starts_special)
        } else {
            byte_level(&tokenizer)?
        };
        let end_of_turn = json!(stops.iter().find(|stop| turns.after_answer.contains(*stop)));
        let named = [
            ("bos_token_id", &config["bos_token"]),
            ("eos_token_id", &config["eos_token"]),
            ("eot_token_id", &end_of_turn),
            ("unknown_token_id", &config["unk_token"]),
            ("padding_token_id", &config["pad_token"]),
        ];
        fields.extend(named.into_iter().filter_map(|(key, token)| Some((key, Value::Count(id(token)?)))));
        fields.extend([
            ("add_bos_token", Value::Flag(added_bos.is_some())),
            ("add_eos_token", Value::Flag(false)),
            ("token_type", Value::List(tokens.iter().map(|&(_, kind)| Value::Int(kind as i32)).collect())),
            ("tokens", Value::List(tokens.iter().map(|(text, _)| Value::Text(text.clone())).collect())),
        ]);
        let fields = fields.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
        let metadata = fields.chain(templates(&config["chat_template"])).chain(name(&tokenizer));
        Ok(Self { metadata: metadata.collect(), added_bos, stops })
    }
}

fn is_sentencepiece(tokenizer: &Json) -> bool {
    let splitting = steps(tokenizer, "pre_tokenizer", "pretokenizers");
    tokenizer["model"]["byte_fallback"] == true && splitting.iter().all(|step| step["type"] != "ByteLevel")
}

/// Phi-3's special tokens swallow the white space after them. llama.cpp does the same for a model of that name.
fn name(tokenizer: &Json) -> Option<(String, Value)> {
    let added = || tokenizer["added_tokens"].as_array().into_iter().flatten();
    let has_ends =
        ["<unk>", "<s>", "</s>", "<|endoftext|>"].iter().all(|end| added().any(|token| token["content"] == *end));
    (has_ends && added().any(|token| token["rstrip"] == true))
        .then(|| ("general.name".into(), Value::Text("phi-3".into())))
}

/// A token past the embedding is left out: the model can neither read nor write it.
fn tokens(tokenizer: &Json, rows: usize) -> Vec<(String, TokenType)> {
    let mut tokens: Vec<_> = (0..rows).map(|id| (format!("[PAD{id}]"), TokenType::Unused)).collect();
    let (model, is_sentencepiece) = (&tokenizer["model"], is_sentencepiece(tokenizer));
    let pieces =
        model["vocab"].as_object().into_iter().flatten().map(|(text, id)| (id, text.as_str(), TokenType::Normal));
    let added = tokenizer["added_tokens"].as_array().into_iter().flatten().filter_map(|token| {
        let kind = if token["special"] == true { TokenType::Control } else { TokenType::UserDefined };
        Some((&token["id"], token["content"].as_str()?, kind))
    });
    for (id, text, kind) in pieces.chain(added) {
        let kind = if is_sentencepiece && text.len() == 6 && text.starts_with("<0x") && text.ends_with('>') {
            TokenType::Byte
        } else if is_sentencepiece && model["unk_token"] == text {
            TokenType::Unknown
        } else {
            kind
        };
        if let Some(token) = id.as_u64().and_then(|id| tokens.get_mut(id as usize)) {
            *token = (text.into(), kind);
        }
    }
    tokens
}

fn merges(tokenizer: &Json) -> impl DoubleEndedIterator<Item = [&str; 2]> {
    let pairs = tokenizer["model"]["merges"].as_array().into_iter().flatten();
    pairs.filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?]))
}

/// The steps of a part of the tokenizer, which is one step or a sequence of them.
fn steps<'a>(tokenizer: &'a Json, part: &str, list: &str) -> &'a [Json] {
    tokenizer[part][list].as_array().map_or(std::slice::from_ref(&tokenizer[part]), Vec::as_slice)
}

/// llama.cpp runs no regular expression of a model's own: it knows some by name.
fn byte_level(tokenizer: &Json) -> std::result::Result<Vec<(&'static str, Value)>, Finding> {
    let is_bytes = |step: &Json, splits: bool| {
        step["type"] == "ByteLevel" && step["use_regex"] == splits && step["add_prefix_space"] == false
    };
    let whole_words = tokenizer["model"]["ignore_merges"] == true;
    let splitting = match steps(tokenizer, "pre_tokenizer", "pretokenizers") {
        [bytes] if is_bytes(bytes, true) => Some("gpt-2"),
        [digits, bytes] if is_bytes(bytes, true) && digits["individual_digits"] == true => Some("smollm"),
        [split, bytes] if is_bytes(bytes, false) => match (split["pattern"]["Regex"].as_str(), whole_words) {
            (Some(LLAMA_3), true) => Some("llama-bpe"),
            (Some(LLAMA_3), false) => Some("dbrx"),
            (Some(QWEN_2), _) => Some("qwen2"),
            (Some(TEKKEN), _) => Some("tekken"),
            _ => None,
        },
        _ => None,
    };
    let splitting = splitting.ok_or_else(|| unsupported("the way that this model's tokenizer splits text"))?;
    Ok(vec![
        ("model", Value::Text("gpt2".into())),
        ("pre", Value::Text(splitting.into())),
        ("merges", Value::List(merges(tokenizer).map(|pair| Value::Text(pair.join(" "))).collect())),
    ])
}

/// llama.cpp joins the pair whose piece scores highest, so a piece's score is minus the rank of its first merge.
fn sentencepiece(tokenizer: &Json, tokens: &[(String, TokenType)], starts_special: bool) -> Vec<(&'static str, Value)> {
    let mut scores = HashMap::new();
    for (rank, pair) in merges(tokenizer).enumerate() {
        scores.entry(pair.concat()).or_insert(-(rank as f32));
    }
    // llama.cpp puts a space before the text and after every special token, or nowhere. A tokenizer that puts it only
    // first puts it nowhere in a prompt that starts with a special token.
    let prepends = |step: &Json| {
        let scheme = &step["prepend_scheme"];
        step["type"] == "Prepend" || scheme == "always" || scheme == "first" && !starts_special
    };
    let parts = [steps(tokenizer, "normalizer", "normalizers"), steps(tokenizer, "pre_tokenizer", "pretokenizers")];
    let scores = tokens.iter().map(|(text, _)| Value::Float(scores.get(text).copied().unwrap_or(LOWEST_SCORE)));
    vec![
        ("model", Value::Text("llama".into())),
        ("pre", Value::Text("default".into())),
        ("scores", Value::List(scores.collect())),
        ("add_space_prefix", Value::Flag(parts.into_iter().flatten().any(prepends))),
    ]
}

/// Given none, llama.cpp would use ChatML.
fn templates(saved: &Json) -> Metadata {
    let entry = |name: &str, source: &str| {
        let key = if name == "default" {
            "tokenizer.chat_template".into()
        } else {
            format!("tokenizer.chat_template.{name}")
        };
        (key, Value::Text(source.into()))
    };
    match saved.as_array() {
        Some(list) => {
            list.iter().filter_map(|one| Some(entry(one["name"].as_str()?, one["template"].as_str()?))).collect()
        }
        None => vec![entry("default", saved.as_str().unwrap_or(JOINED))],
    }
}
