use serde_json::json;

use crate::{ChatTemplate, Finding, JobSpec, TargetModules};

fn parse(yaml: &str) -> Result<JobSpec, Finding> {
    JobSpec::from_yaml(&format!("model: m\ntraining_file: t\n{yaml}"))
}

#[test]
fn the_documented_defaults_are_the_defaults() {
    let manual = include_str!("../../../docs/job-spec.md");
    let example = manual.split("```yaml").nth(1).and_then(|rest| rest.split("```").next()).unwrap();
    assert_eq!(JobSpec::from_yaml(example), Ok(JobSpec::new("HuggingFaceTB/SmolLM2-135M-Instruct", "train.jsonl")));
}

#[test]
fn a_spec_survives_being_written_out_in_either_spelling() {
    let spec = parse(
        "suffix: no\nmetadata: {a: b}\nhyperparameters: {learning_rate: 7e-5, max_steps: 9}\n\
         lora: {alpha: 8, target_modules: q_proj}\n\
         data: {chat_template: none, chat_template_kwargs: {z: null, a: auto}, columns: {prompt: '{{ q }}'}}",
    )
    .unwrap();
    assert_eq!((spec.suffix.as_deref(), spec.hyperparameters.learning_rate), (Some("no"), 7e-5));
    assert_eq!(spec.lora.target_modules, TargetModules::Named(vec!["q_proj".into()]));
    assert_eq!(spec.data.chat_template, ChatTemplate::None);
    assert_eq!(json!(spec.data.chat_template_kwargs).to_string(), r#"{"z":null,"a":"auto"}"#);
    assert_eq!(JobSpec::from_value(json!(spec)).as_ref(), Ok(&spec));
    assert_eq!(JobSpec::from_value(super::openai::mirror(&spec)), Ok(spec));
}

#[test]
fn openais_spellings_are_accepted() {
    let spec = parse(
        "seed: null\nintegrations: []\nhyperparameters: {batch_size: 2}\nmethod:\n  type: supervised\n  dpo: null\n  \
         supervised: {hyperparameters: {n_epochs: 5, batch_size: auto, learning_rate_multiplier: 2}}",
    )
    .unwrap();
    let hyperparameters = spec.hyperparameters;
    assert_eq!((hyperparameters.n_epochs, hyperparameters.batch_size, hyperparameters.learning_rate), (5, 2, 4e-4));
    assert_eq!(parse("hyperparameters: {n_epochs: auto, learning_rate_multiplier: auto}"), parse(""));
}

#[test]
fn dpo_has_defaults_of_its_own() {
    let settings = |yaml| {
        let spec = parse(&format!("method: {{type: dpo, dpo: {{hyperparameters: {{{yaml}}}}}}}")).unwrap();
        assert_eq!(JobSpec::from_value(super::openai::mirror(&spec)).as_ref(), Ok(&spec));
        (spec.hyperparameters.learning_rate, spec.hyperparameters.beta)
    };
    assert_eq!(settings("beta: auto"), (5e-6, Some(0.1)));
    assert_eq!(settings("beta: 0.5, learning_rate_multiplier: 2"), (1e-5, Some(0.5)));
    let refusal = parse("method: {type: dpo}\nhyperparameters: {learning_rate: fast}").unwrap_err();
    assert_eq!(refusal.remedy, "Correct it, or leave it out.");
}

#[test]
fn an_unknown_field_is_named_with_the_nearest_right_one() {
    for (yaml, param, nearest) in [
        ("hyperparameters: {learning_rat: 1}", "hyperparameters.learning_rat", "hyperparameters.learning_rate"),
        ("hyperparams: {}", "hyperparams", "hyperparameters"),
        ("learning_rate: 1", "learning_rate", "hyperparameters.learning_rate"),
        ("lora: {rank: 4}", "lora.rank", "lora.r"),
        ("checkpoint: {every: 4}", "checkpoint.every", "checkpoint.every_steps"),
        ("data: {columns: {promt: a}}", "data.columns.promt", "data.columns.prompt"),
        ("Seed: null", "Seed", "seed"),
    ] {
        let finding = parse(yaml).unwrap_err();
        assert_eq!(finding.to_string(), format!("Unknown field `{param}`. Did you mean `{nearest}`?"));
        assert_eq!(finding.param.as_deref(), Some(param));
    }
}

#[test]
fn a_wrong_value_is_refused_with_its_field_and_cause() {
    for (yaml, code, param, words) in [
        ("lora: {r: 0}", "invalid_value", "lora.r", "from 1 to 512"),
        ("lora: [1]", "invalid_value", "lora", "a mapping"),
        ("lora: {target_modules: []}", "invalid_value", "lora.target_modules", "q_proj"),
        ("hyperparameters: {n_epochs: 1.5}", "invalid_value", "hyperparameters.n_epochs", "a whole number"),
        ("hyperparameters: {learning_rate: -1}", "invalid_value", "hyperparameters.learning_rate", "is -1"),
        ("precision: fp32", "invalid_value", "precision", "`f32`"),
        ("evaluation: {holdout: 1}", "invalid_value", "evaluation.holdout", "below 1"),
        ("evaluation: {every_steps: 5}", "invalid_value", "evaluation.every_steps", "no validation rows"),
        ("metadata: {a: \"\\0\"}", "invalid_value", "metadata.a", "NUL"),
        ("evaluation: {early_stopping_patience: 2}", "invalid_value", "evaluation.early_stopping_patience", "no val"),
        ("method: {type: reinforcement, reinforcement: {}}", "unsupported_setting", "method.type", "dpo"),
        ("method: {type: orpo}", "invalid_value", "method.type", "`dpo`"),
        ("method: {dpo: {hyperparameters: {beta: 1}}}", "conflicting_fields", "method.dpo", "`supervised`"),
        ("hyperparameters: {beta: 0.1}", "conflicting_fields", "hyperparameters.beta", "`supervised`"),
        ("method: {type: dpo}\ndata: {train_on: all}", "conflicting_fields", "data.train_on", "`dpo`"),
        ("quantization: nf4\nprecision: fp8", "unsupported_setting", "precision", "nf4"),
        ("integrations: [{type: wandb}]", "unsupported_setting", "integrations", "Leave it out"),
        (
            "hyperparameters: {learning_rate: 0.1, learning_rate_multiplier: 2}",
            "conflicting_fields",
            "hyperparameters.learning_rate_multiplier",
            "0.0004",
        ),
    ] {
        let finding = parse(yaml).unwrap_err();
        assert_eq!((&*finding.code, finding.param.as_deref()), (code, Some(param)), "{finding}");
        assert!(finding.to_string().contains(words), "{finding}");
    }
}

#[test]
fn what_is_no_spec_is_refused() {
    assert_eq!(JobSpec::from_yaml("model: m").unwrap_err().param.as_deref(), Some("training_file"));
    for text in ["", "- a", "model: [", "model: a\nmodel: b"] {
        assert_eq!(JobSpec::from_yaml(text).unwrap_err().code, "malformed_spec", "{text}");
    }
    for number in [".nan", ".inf", "1e999"] {
        assert!(parse(&format!("hyperparameters: {{learning_rate: {number}}}")).is_err(), "{number}");
    }
}

#[test]
fn a_users_text_cannot_steer_the_terminal() {
    let shown = parse("\"\\e[2J\": 1").unwrap_err().file("a\rb").line(3).to_string();
    assert!(shown.starts_with(r"a\rb:3: Unknown field `\u{1b}[2J`"), "{shown}");
}
