//! Builds a tokenizer from whichever files a model has, by the rules of the class that transformers would choose.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper, Result, Tokenizer};

use super::TOKENIZER_FILE;
use super::config::{self, Config, Files};
use super::sentencepiece::{self, SPACE};
use super::words::QWEN_PATTERN;

const SENTENCEPIECE_FILE: &str = "tokenizer.model";
const CLASS: &str = "tokenizer_class";

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Llama,
    Gemma,
    Gpt2,
    NeoX,
    Qwen2,
    /// The files' own rules.
    Generic,
}

impl Class {
    fn choose(config: &Config, model_config: &Config) -> Self {
        let named = config.get(CLASS).and_then(Value::as_str).map(|class| class.trim_end_matches("Fast"));
        match (model_config.get("model_type").and_then(Value::as_str).unwrap_or_default(), named) {
            // transformers does not trust what these models' configs name.
            ("mistral" | "phi3" | "gpt_bigcode", _) => Self::Generic,
            ("qwen2", _) | ("qwen3", None) | (_, Some("Qwen2Tokenizer")) => Self::Qwen2,
            ("gpt2" | "phi", None) | (_, Some("GPT2Tokenizer")) => Self::Gpt2,
            ("gemma3" | "gemma3_text", None) | (_, Some("GemmaTokenizer")) => Self::Gemma,
            ("mpt", None) | (_, Some("GPTNeoXTokenizer")) => Self::NeoX,
            (_, Some("LlamaTokenizer")) => Self::Llama,
            _ => Self::Generic,
        }
    }
}

/// Also gives the config, with the special tokens' names gathered from all the files that have held them.
pub fn load(files: &mut Files) -> Result<(Tokenizer, Config)> {
    let (mut config, model_config) = (config::read(files)?, files.object("config.json")?);
    let class = Class::choose(&config, &model_config);
    let listed = config::listed_tokens(files, &config)?;
    let whole = files.read(TOKENIZER_FILE)?;
    let (mut tokenizer, own_tokens) = if let Some(bytes) = &whole {
        (Tokenizer::from_bytes(bytes).map_err(|error| format!("{TOKENIZER_FILE}: {error}"))?, Vec::new())
    } else if let Some(bytes) = files.read(SENTENCEPIECE_FILE)? {
        let built = sentencepiece::build(&bytes, class, &mut config, &listed);
        built.map_err(|error| format!("{SENTENCEPIECE_FILE}: {error}"))?
    } else {
        (byte_level(files, class, &config)?, Vec::new())
    };
    tokenizer.with_padding(None).with_truncation(None)?;
    config::name_ends(&mut config, &model_config, &tokenizer);
    // An export may stand without config.json, and the class that was passed over would then be believed.
    if !follow(class, &mut tokenizer, &config)? && matches!(class, Class::Generic | Class::Llama) {
        config.insert(CLASS.into(), "PreTrainedTokenizerFast".into());
    } else if class == Class::Qwen2 {
        config.insert(CLASS.into(), "Qwen2Tokenizer".into());
    }
    config::add_missing(&mut tokenizer, listed.into_iter().map(|(_, token)| token).chain(own_tokens), &config)?;
    if whole.is_none() && flag(&config, "add_bos_token") == Some(true) {
        add_bos(&mut tokenizer, &config)?;
    }
    Ok((tokenizer, config))
}

pub fn flag(config: &Config, name: &str) -> Option<bool> {
    config.get(name).and_then(Value::as_bool)
}

/// A step of a tokenizer, as tokenizer.json would spell it.
pub fn step<T: DeserializeOwned>(description: Value) -> Result<Option<T>> {
    Ok(Some(serde_json::from_str(&description.to_string())?))
}

/// From vocab.json and merges.txt.
fn byte_level(files: &mut Files, class: Class, config: &Config) -> Result<Tokenizer> {
    let (Some(vocab), Some(merges)) = (files.read("vocab.json")?, files.read("merges.txt")?) else {
        return Err("the model has no tokenizer files".into());
    };
    let vocab: Vocab = serde_json::from_slice(&vocab).map_err(|error| format!("vocab.json: {error}"))?;
    let merges = String::from_utf8(merges).map_err(|error| format!("merges.txt: {error}"))?;
    let merge = |line: &str| match line.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err("merges.txt has a line that is not two tokens"),
    };
    let merges = merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).map(merge);
    let merges = merges.collect::<std::result::Result<_, _>>()?;
    let mut tokenizer = Tokenizer::new(BPE::builder().vocab_and_merges(vocab, merges).build()?);

    let bytes = ByteLevel::new(flag(config, "add_prefix_space") == Some(true), true, class != Class::Qwen2);
    let splitting = match class {
        Class::Qwen2 => {
            let words =
                json!({"type": "Split", "pattern": {"Regex": QWEN_PATTERN}, "behavior": "Isolated", "invert": false});
            json!({"type": "Sequence", "pretokenizers": [words, bytes]})
        }
        _ => json!(bytes),
    };
    tokenizer.with_pre_tokenizer(step::<PreTokenizerWrapper>(splitting)?).with_decoder(Some(bytes));
    if matches!(class, Class::Qwen2 | Class::NeoX) {
        tokenizer.with_normalizer(step::<NormalizerWrapper>(json!({"type": "NFC"}))?)?;
    }
    Ok(tokenizer)
}

/// For two classes, files often differ from the class's own rule, and the rule wins. Says whether it was one of them.
fn follow(class: Class, tokenizer: &mut Tokenizer, config: &Config) -> Result<bool> {
    let byte_level = matches!(tokenizer.get_decoder(), Some(DecoderWrapper::ByteLevel(_)));
    let prefix_space = flag(config, "add_prefix_space");
    match class {
        Class::Gpt2 => tokenizer.with_pre_tokenizer(Some(ByteLevel::new(prefix_space == Some(true), true, true))),
        Class::Llama if !byte_level => {
            let scheme = match (prefix_space, flag(config, "legacy")) {
                (Some(false), _) => PrependScheme::Never,
                (_, Some(true)) => PrependScheme::Always,
                _ => PrependScheme::First,
            };
            tokenizer.with_pre_tokenizer(Some(Metaspace::new(SPACE, scheme, false)))
        }
        _ => return Ok(false),
    }
    .with_normalizer(None::<NormalizerWrapper>)?;
    Ok(true)
}

fn add_bos(tokenizer: &mut Tokenizer, config: &Config) -> Result<()> {
    let text = config.get("bos_token").and_then(Value::as_str);
    let Some((text, id)) = text.and_then(|text| Some((text, tokenizer.token_to_id(text)?))) else { return Ok(()) };
    let bos = SpecialToken::new("bos".into(), vec![id], vec![text.into()])?;
    let template = TemplateProcessing::builder()
        .try_single("bos $A")?
        .try_pair("bos $A bos:1 $B:1")?
        .special_tokens(vec![bos])
        .build()?;
    tokenizer.with_post_processor(Some(template));
    Ok(())
}
