//! Tokenizers in every kind of file, and what generation needs of them.

use std::fs;

use luthier_data::TextStream;
use serde_json::{Value, json};

use crate::support::*;

/// A folder as make_tokenizers.py lays it out.
fn job_for(case: &Value) -> Job {
    let vocabulary = case["vocabulary"].as_str().unwrap();
    let job = Job::on(if vocabulary == "metaspace" { vocabulary } else { "byte_level" });
    let at = |name: &str| job.model.path().join(name);
    fs::write(at("tokenizer_config.json"), case["config"].to_string()).unwrap();
    if !fixture(vocabulary).is_dir() {
        let whole: Value = serde_json::from_slice(&fs::read(at("tokenizer.json")).unwrap()).unwrap();
        fs::remove_file(at("tokenizer.json")).unwrap();
        if vocabulary == "merges" {
            let merges: Vec<(String, String)> = serde_json::from_value(whole["model"]["merges"].clone()).unwrap();
            let lines: String = merges.iter().map(|(left, right)| format!("{left} {right}\n")).collect();
            fs::write(at("merges.txt"), format!("#version: 0.2\n{lines}")).unwrap();
            fs::write(at("vocab.json"), whole["model"]["vocab"].to_string()).unwrap();
        } else {
            fs::copy(fixture(&format!("sentencepiece/{vocabulary}.model")), at("tokenizer.model")).unwrap();
        }
    }
    job.edit("config.json", "model_type", case["model_type"].clone())
}

/// The texts, and a job and their ids for each case.
pub fn cases() -> (Vec<String>, Vec<(Job, Value)>) {
    let file = fs::read_to_string(fixture("tokenizers.jsonl")).unwrap();
    let mut lines = file.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let texts = serde_json::from_value(lines.next().unwrap()).unwrap();
    (texts, lines.map(|case| (job_for(&case), case)).collect())
}

#[test]
fn every_kind_of_folder_and_its_export_give_the_ids_of_transformers() {
    let (texts, cases) = cases();
    assert_eq!(cases.len(), 17);
    for (job, case) in cases {
        let exported = Job::on("byte_level");
        job.open().unwrap().chat().save(exported.model.path()).unwrap();
        for encoder in [job.open().unwrap(), exported.open().unwrap()] {
            for (text, expected) in texts.iter().zip(case["ids"].as_array().unwrap()) {
                let mut expected: Vec<u32> = serde_json::from_value(expected.clone()).unwrap();
                // A text that spells BOS does not get it twice.
                if expected.starts_with(&[1, 1]) {
                    expected.remove(0);
                }
                let found = encoder.chat().text_prompt(text).unwrap();
                assert_eq!(
                    found, expected,
                    "{text:?} {} {} {}",
                    case["vocabulary"], case["model_type"], case["config"]
                );
            }
        }
    }
}

#[test]
fn a_folder_without_a_sound_tokenizer_is_refused() {
    let job = Job::new();
    fs::remove_file(job.model.path().join("tokenizer.json")).unwrap();
    assert_contains(&job.open().err().unwrap().message, "no tokenizer files");
    for bytes in [&b""[..], b"version https://git-lfs.github.com/spec/v1"] {
        fs::write(job.model.path().join("tokenizer.model"), bytes).unwrap();
        assert_contains(&job.open().err().unwrap().message, "tokenizer.model");
    }
}

#[test]
fn a_pad_token_past_the_embedding_does_no_harm() {
    let mut job = cases().1.remove(1).0;
    job.limits.embedding_rows = 400;
    assert_eq!(job.open().unwrap().chat().text_prompt("<pad>").unwrap(), [1, 400]);
    assert_eq!(job.show(chat(&["Q", "A"])).matches("«").count(), 1);
}

#[test]
fn a_qwen2_that_names_another_class_splits_alike_from_its_export() {
    let (texts, cases) = cases();
    let (job, _) = cases.into_iter().find(|(_, case)| case["model_type"] == "qwen2").unwrap();
    let (job, exported) = (job.config("tokenizer_class", "GPT2Tokenizer"), Job::on("byte_level"));
    job.open().unwrap().chat().save(exported.model.path()).unwrap();
    let [trained, reopened] = [&job, &exported].map(|job| job.open().unwrap());
    for text in texts {
        assert_eq!(reopened.chat().text_prompt(&text), trained.chat().text_prompt(&text), "{text:?}");
    }
}

#[test]
fn a_prompt_is_what_training_puts_before_the_answer_also_from_the_export() {
    let templates = [json!(null), json!("plain"), json!("none"), json!(template("inst")), json!(template("tools"))];
    for (model, source) in ["byte_level", "metaspace"].into_iter().flat_map(|m| templates.iter().map(move |t| (m, t))) {
        let job = Job::on(model).config("chat_template", CHATML).data("chat_template", source.clone());
        let dataset = job.encode(&[chat(&["Which wood?", "\nSpruce"])]);
        let sequence = dataset.sequence(0);
        let before = sequence.trained.iter().position(|&trained| trained).unwrap();

        let exported = Job::on("byte_level");
        job.open().unwrap().chat().save(exported.model.path()).unwrap();
        for encoder in [job.open().unwrap(), exported.open().unwrap()] {
            let prompt = encoder.chat().prompt(&chat(&["Which wood?"])["messages"], None).unwrap();
            // A token that joins the prompt's end to the answer is trained, and is not the prompt's last.
            assert!(prompt.starts_with(&sequence.tokens[..before]) && prompt.len() <= before + 1, "{model} {source}");
            assert!(encoder.chat().stop_tokens().contains(sequence.tokens.last().unwrap()), "{model} {source}");
        }
    }
    let encoder = Job::new().open().unwrap();
    assert_eq!(encoder.chat().prompt(&json!([]), None).unwrap_err().code, "invalid_message");
    let tools = json!([{"type": "function", "function": {"name": "plane"}}]);
    assert_eq!(
        encoder.chat().prompt(&chat(&["Q"])["messages"], Some(&tools)).unwrap_err().code,
        "template_drops_input"
    );
}

#[test]
fn streamed_text_comes_in_whole_characters_and_survives_stray_bytes() {
    for job in [Job::new(), cases().1.remove(0).0] {
        let encoder = job.open().unwrap();
        let chat = encoder.chat();
        let stream = |ids: &[u32]| {
            let mut stream = TextStream::default();
            let parts: Vec<String> = ids.iter().map(|&id| stream.push(chat, id).unwrap()).collect();
            (parts.concat(), stream.finish(chat).unwrap())
        };
        let ids = &chat.text_prompt("the top  弦🎻 again").unwrap()[1..];
        assert_eq!(stream(ids), ("the top  弦🎻 again".into(), String::new()));

        let mut cut = chat.text_prompt("弦🎻").unwrap()[1..].to_vec();
        cut.pop();
        let (shown, held) = stream(&cut);
        assert!(shown == "弦" && held.starts_with('\u{fffd}'), "{shown} {held}");
        let (shown, _) = stream(&[&cut, ids].concat());
        assert!(shown.starts_with("弦\u{fffd}") && shown.ends_with("top  弦🎻 again"), "{shown}");
    }
}

#[test]
fn the_templates_tokens_are_listed() {
    let job = Job::new();
    let listed = |row| job.open().unwrap().template_tokens(&job.encode(&[row]));
    assert_eq!(listed(chat(&["Q", "A"])), [(3, "<|im_start|>".into()), (4, "<|im_end|>".into())]);
    assert_eq!(listed(json!({"text": "Maple"})), []);
}
