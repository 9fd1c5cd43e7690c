//! The files around a vocabulary that name its special and added tokens.

use std::path::Path;
use std::{fs, io};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};
use tokenizers::{AddedToken, Result, Tokenizer};

pub const CONFIG_FILE: &str = "tokenizer_config.json";

pub type Config = Map<String, Value>;

/// A model's folder, with a hash of all that has been read from it.
pub struct Files<'a> {
    folder: &'a Path,
    hash: Sha256,
}

impl<'a> Files<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, hash: Sha256::new() }
    }

    pub fn read(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        let bytes = match fs::read(self.folder.join(name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes.map_err(|error| format!("{name}: {error}"))?,
        };
        self.hash.update(format!("{name} {}", bytes.len()));
        self.hash.update(&bytes);
        Ok(Some(bytes))
    }

    /// An absent file is an empty object.
    pub fn object(&mut self, name: &str) -> Result<Config> {
        let Some(bytes) = self.read(name)? else { return Ok(Map::new()) };
        Ok(serde_json::from_slice(&bytes).map_err(|error| format!("{name}: {error}"))?)
    }

    pub fn digest(self) -> String {
        hex::encode(self.hash.finalize())
    }
}

/// tokenizer_config.json with what special_tokens_map.json adds, and the named tokens as plain strings.
pub fn read(files: &mut Files) -> Result<Config> {
    let mut config = files.object(CONFIG_FILE)?;
    for (name, token) in files.object("special_tokens_map.json")? {
        config.entry(name).or_insert(token);
    }
    for (_, token) in config.iter_mut().filter(|(key, _)| key.ends_with("_token")) {
        if let Some(content) = token.get("content") {
            *token = content.clone();
        }
    }
    // Some conversions left empty names, which stand for no token.
    config.retain(|key, token| !(key.ends_with("_token") && *token == ""));
    Ok(config)
}

/// Where only config.json tells BOS and EOS, it does so by their ids.
pub fn name_ends(config: &mut Config, model_config: &Config, tokenizer: &Tokenizer) {
    for name in ["bos_token", "eos_token"] {
        let id = token_ids(model_config.get(&format!("{name}_id"))).next();
        if let Some(token) = id.and_then(|id| tokenizer.id_to_token(id)) {
            config.entry(name).or_insert(token.into());
        }
    }
}

/// `bos_token`, `eos_token` and their kin, which templates read by name.
pub fn named_tokens(config: &Config) -> impl Iterator<Item = (&str, &str)> {
    config.iter().filter(|(key, _)| key.ends_with("_token")).filter_map(|(key, token)| Some((&**key, token.as_str()?)))
}

/// One id, or a list of them.
pub fn token_ids(value: Option<&Value>) -> impl Iterator<Item = u32> {
    let values = value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    values.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok())
}

/// The added tokens that the config or the older added_tokens.json lists, in the order of their ids.
pub fn listed_tokens(files: &mut Files, config: &Config) -> Result<Vec<(u32, AddedToken)>> {
    let mut listed: Vec<(u32, AddedToken)> = match config.get("added_tokens_decoder").and_then(Value::as_object) {
        Some(tokens) => tokens
            .iter()
            .filter_map(|(id, token)| Some((id.parse().ok()?, serde_json::from_value(token.clone()).ok()?)))
            .collect(),
        None => {
            let token = |text: &String| AddedToken::from(text, special_tokens(config).any(|special| special == text));
            let ids = files.object("added_tokens.json")?;
            ids.iter().filter_map(|(text, id)| Some((token_ids(Some(id)).next()?, token(text)))).collect()
        }
    };
    listed.sort_by_key(|(id, _)| *id);
    Ok(listed)
}

/// Adds `tokens`, then the config's special ones, but none that is an added token already.
pub fn add_missing(tokenizer: &mut Tokenizer, tokens: impl Iterator<Item = AddedToken>, config: &Config) -> Result<()> {
    let mut known: ahash::AHashSet<String> = tokenizer.get_added_vocabulary().get_vocab().keys().cloned().collect();
    let all = tokens.chain(special_tokens(config).map(|token| AddedToken::from(token, true)));
    tokenizer.add_tokens(all.filter(|token| known.insert(token.content.clone())).collect::<Vec<_>>())?;
    Ok(())
}

fn special_tokens(config: &Config) -> impl Iterator<Item = &str> {
    let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| config.get(key)?.as_array());
    let extra =
        lists.into_iter().flatten().flatten().filter_map(|token| token.get("content").unwrap_or(token).as_str());
    named_tokens(config).map(|(_, token)| token).chain(extra)
}
