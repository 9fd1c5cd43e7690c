//! Generation against transformers'. `bench/recipe_reference.py` makes the expected tokens.

use std::collections::BTreeMap;

use luthier_data::Chat;
use luthier_engine::generate::{Adapter, Completion, Generator, Sampling, Setup};
use luthier_engine::{Error, OpenDevice};
use luthier_kernels::{Backend, Precision};
use luthier_spec::chat::FinishReason;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{cpu, fixture, recipe_file};

#[derive(Deserialize)]
struct Greedy {
    messages: Value,
    max_tokens: usize,
    /// By model: the base's answer, then the one with its starting adapter.
    answers: BTreeMap<String, [Vec<u32>; 2]>,
}

fn greedy() -> Greedy {
    serde_json::from_slice(&std::fs::read(recipe_file("greedy.json")).unwrap()).unwrap()
}

fn load(model: &str, backend: impl Backend + 'static) -> (Generator, Chat, Adapter) {
    let model_dir = fixture(model);
    let chat = Chat::open(&model_dir, &<_>::default(), <_>::default()).unwrap();
    let adapter = Adapter::read(&model_dir.join("start"), &model_dir).unwrap();
    let lora = Some(adapter.lora.clone());
    let setup = Setup { model_dir, lora, precision: <_>::default(), quantization: <_>::default(), context: 400 };
    let device = OpenDevice { name: "test".into(), backend: Box::new(backend) };
    (Generator::load_on(device, &setup).unwrap(), chat, adapter)
}

/// The base's answer and the adapter's, written in turns on one generator.
fn assert_greedy(model: &str, backend: impl Backend + 'static, max_tokens: usize) {
    let (Greedy { messages, answers: expected, .. }, (mut generator, chat, adapter)) = (greedy(), load(model, backend));
    let sampling = Sampling { max_tokens: Some(max_tokens), ..Sampling::default() };
    let mut answers = [(); 2].map(|()| generator.begin(&chat, &messages, None, &sampling).unwrap());
    let mut under_way = vec![0, 1];
    while !under_way.is_empty() {
        under_way.retain(|&side| {
            generator.set_adapter((side == 1).then_some(&adapter)).unwrap();
            generator.advance(&mut answers[side], &chat, &mut |_| true).unwrap().is_none()
        });
    }
    for (answer, expected) in answers.iter().zip(&expected[model]) {
        assert_eq!(answer.tokens(), &expected[..expected.len().min(max_tokens)], "{model}");
    }
}

#[test]
fn greedy_answers_are_those_of_transformers_in_every_architecture() {
    let Greedy { answers, max_tokens, .. } = greedy();
    assert!(answers.len() >= 10);
    answers.keys().for_each(|model| assert_greedy(model, cpu(Precision::F32), max_tokens));
}

/// Tiny models with a tied head repeat one token when greedy. Drawn tokens vary, and move with every logit.
#[test]
fn a_token_drawn_over_the_cache_is_the_one_drawn_after_reading_all_again() {
    for model in greedy().answers.keys() {
        let (mut generator, chat, _) = load(model, cpu(Precision::F32));
        let mut draw = |prompt: &[u32], count| {
            let sampling = Sampling { max_tokens: Some(count), temperature: 1.0, ..Sampling::default() };
            let mut answer = generator.begin_after(&chat, prompt.into(), &sampling).unwrap();
            while generator.advance(&mut answer, &chat, &mut |_| true).unwrap().is_none() {}
            [prompt, answer.tokens()].concat()
        };
        let whole = draw(&Vec::from_iter(10..60), 30);
        assert!(whole.len() > 66, "{model}");
        (50..whole.len()).for_each(|length| assert_eq!(draw(&whole[..length], 1), whole[..=length], "{model}"));
    }
}

#[test]
fn greedy_answers_are_the_same_on_an_emulated_card() {
    for model in ["qwen3", "mpt"] {
        assert_greedy(model, luthier_emulator::backend(75, Precision::F32), 4);
    }
}

fn ask(prompt: &str, sampling: &Sampling, pieces_wanted: usize) -> Result<Completion, Error> {
    let ((mut generator, chat, _), mut pieces) = (load("llama", cpu(Precision::F32)), Vec::new());
    let completion =
        generator.generate(&chat, &json!([{"role": "user", "content": prompt}]), None, sampling, &mut |piece| {
            pieces.push(piece.to_owned());
            pieces.len() < pieces_wanted
        })?;
    assert_eq!(pieces.concat(), completion.text);
    Ok(completion)
}

#[test]
fn an_answer_follows_its_seed_and_ends_where_it_is_told_to() {
    let sampling = Sampling { max_tokens: Some(40), temperature: 1.0, top_p: 0.9, seed: 7, stop: Vec::new() };
    let whole = ask("Hi", &sampling, usize::MAX).unwrap();
    assert_eq!((whole.finish_reason, whole.prompt_tokens, whole.completion_tokens), (FinishReason::Length, 21, 40));
    assert_eq!(ask("Hi", &sampling, usize::MAX).unwrap(), whole);
    assert_ne!(ask("Hi", &Sampling { seed: 8, ..sampling.clone() }, usize::MAX).unwrap().text, whole.text);

    let stop: String = whole.text.chars().skip(12).take(4).collect();
    let stopped = ask("Hi", &Sampling { stop: vec![stop.clone()], ..sampling.clone() }, usize::MAX).unwrap();
    assert_eq!((stopped.finish_reason, &*stopped.text), (FinishReason::Stop, whole.text.split(&stop).next().unwrap()));
    let declined = ask("Hi", &sampling, 2).unwrap();
    assert!(declined.completion_tokens < 40 && whole.text.starts_with(&declined.text));
}

#[test]
fn the_context_bounds_the_prompt_and_the_answer() {
    let full = ask(&"x".repeat(378), &Sampling::default(), usize::MAX).unwrap();
    assert_eq!((full.finish_reason, full.prompt_tokens, full.completion_tokens), (FinishReason::Length, 397, 3));
    let error = ask(&"x".repeat(381), &Sampling::default(), usize::MAX).unwrap_err();
    assert!(matches!(&error, Error::Refused(findings) if findings.0[0].code == "context_length_exceeded"), "{error}");
}

#[test]
fn an_adapter_of_another_scale_is_refused() {
    let (mut generator, _, mut adapter) = load("llama", cpu(Precision::F32));
    adapter.lora.alpha *= 2.0;
    assert!(generator.set_adapter(Some(&adapter)).is_err());
}
