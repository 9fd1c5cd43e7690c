use std::fs;

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn tokens_and_masks_equal_those_of_transformers() {
    let cases = fs::read_to_string(fixture("expected.jsonl")).unwrap();
    assert_eq!(cases.lines().count(), 26);
    for case in cases.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let job = Job::on(case["model"].as_str().unwrap())
            .config("chat_template", template(case["template"].as_str().unwrap()))
            .data("chat_template_kwargs", json!({"style": "terse"}));
        let dataset = job.encode(&[case["row"].clone()]);
        let (sequence, shown) = (dataset.sequence(0), job.show_all(&dataset));
        let mask: String = sequence.trained.iter().map(|&trained| if trained { '1' } else { '0' }).collect();
        assert_eq!((&json!(sequence.tokens), &json!(mask)), (&case["ids"], &case["mask"]), "{shown:?}");
    }
}

#[test]
fn eos_is_added_only_where_the_template_ends_no_turn() {
    let job = Job::new().data("chat_template", "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}");
    assert_eq!(job.show(chat(&["Q", "A", "R", "B"])), "user: Q\n\nassistant:« A»\n\nuser: R\n\nassistant:« B</s>»");
    let joined = Job::new().data("chat_template", "none");
    assert_eq!(joined.show(json!({"prompt": "Q=", "completion": "B\n"})), "<s>Q=«B\n</s>»");
    assert_eq!(joined.show(json!({"prompt": "<s>Q=", "completion": "B</s>"})), "<s>Q=«B</s>»");
}

#[test]
fn an_answer_ends_at_the_first_token_that_stops_generation() {
    let job = Job::new().data("chat_template", format!("{CHATML}{{{{ eos_token if not add_generation_prompt }}}}"));
    let job = job.edit("generation_config.json", "eos_token_id", json!([2, 4]));
    assert!(job.show(chat(&["Q", "A"])).ends_with("«A<|im_end|>»"));
}

#[test]
fn weights_and_train_on_choose_what_carries_loss() {
    let mut row = chat(&["Q", "A", "R", "B", "S", "C"]);
    row["messages"][1]["weight"] = 0.into();
    row["messages"][5]["weight"] = 0.into();
    let job = Job::new().data("chat_template", template("inst"));
    assert_eq!(job.show(row.clone()), "<s>[INST] Q [/INST] A</s>[INST] R [/INST]« B</s>»");
    let all = job.data("train_on", "all");
    assert_eq!(all.show(row.clone()), "<s>«[INST] Q [/INST]» A</s>«[INST] R [/INST] B</s>[INST] S [/INST]»");
    row["messages"][3]["weight"] = 0.into();
    assert_eq!(Job::new().refusal(&[row]).code, "nothing_to_train");
}

#[test]
fn a_template_that_wants_arguments_as_text_gets_them_so() {
    let source = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}\
                  {{ c.function.name + ':' + c.function.arguments }}{% endfor %}\n{% endfor %}";
    assert_eq!(Job::new().data("chat_template", source).show(call("f", json!({"b": 1}))), r#"Go«f:{"b": 1}</s>»"#);
}

#[test]
fn a_template_that_looks_for_a_phrase_still_sees_it() {
    let source = format!("{{{{ 'ON' if 'think hard' in messages[0].content }}}}{CHATML}");
    assert!(Job::new().data("chat_template", source).show(chat(&["think hard", "A"])).starts_with("ON<|im_start|>"));
}

#[test]
fn dropped_earlier_reasoning_is_a_warning() {
    let job = Job::new().data("chat_template", template("thinking"));
    let dataset = job.encode(&[chat(&["Q", "<think>Hm</think>A", "R", "B"])]);
    assert_eq!(codes(dataset.warnings()), ["earlier_reasoning_dropped"]);
}

#[test]
fn faults_of_a_template_are_named() {
    let refusal = |source: &str| Job::new().data("chat_template", source).refusal(&[chat(&["Q", "A"])]);
    assert_eq!(refusal("{{ unclosed").code, "invalid_template");
    assert_eq!(refusal("llama3").code, "invalid_template");
    assert_eq!(refusal("{% for m in messages %}{{ m.content | length }}{% endfor %}").code, "answers_not_found");
    let raised = refusal("{{ raise_exception('Roles must alternate') }}");
    assert_eq!(place(&raised), ("template_failed", 1));
    assert_contains(&raised.message, "Roles must alternate");
}

#[test]
fn rows_with_tools_take_the_models_tool_template() {
    let named = json!([{"name": "default", "template": CHATML}, {"name": "tool_use", "template": template("tools")}]);
    let job = Job::new().config("chat_template", named);
    let mut row = chat(&["Q", "A"]);
    assert!(job.show(row.clone()).starts_with("<|im_start|>"));
    row["tools"] = json!([{"type": "function", "function": {"name": "plane"}}]);
    assert!(job.show(row).starts_with("<s>Style"));
}

#[test]
fn the_export_carries_the_template_that_was_trained() {
    let rows = [chat(&["Q", "A"]), json!({"text": "Maple"})];
    for job in [Job::on("metaspace"), Job::new(), Job::new().data("chat_template", template("inst"))] {
        let exported = Job::on("byte_level");
        job.open().unwrap().chat().save(exported.model.path()).unwrap();
        assert!(exported.model.path().join("chat_template.jinja").exists());
        assert_eq!(exported.encode(&rows).fingerprint(), job.encode(&rows).fingerprint());
    }
}

#[test]
fn the_exported_template_defaults_to_the_jobs_variables() {
    let source = format!("\n{{{{ bos_token ~ tone ~ (more | tojson) }}}}{CHATML}");
    let more = json!({"a": [null, false, -1.5e-7], "b": {"c": "é \"%}\\\n"}});
    let variables = json!({"tone": "dry", "more": more, "bos_token": "B", "not a name": 1, "none": 2});
    let job = Job::new().data("chat_template", source).data("chat_template_kwargs", variables);
    let exported = Job::on("byte_level");
    job.open().unwrap().chat().save(exported.model.path()).unwrap();

    let trained = job.show(chat(&["Q", "A"]));
    assert!(trained.starts_with("\nBdry{"), "{trained}");
    assert_eq!(exported.show(chat(&["Q", "A"])), trained);
    let overridden = exported.data("chat_template_kwargs", json!({"tone": "wet"}));
    assert_eq!(overridden.show(chat(&["Q", "A"])), trained.replace("dry", "wet"));
}
