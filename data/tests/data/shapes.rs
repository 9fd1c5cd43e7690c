use serde_json::json;

use crate::support::*;

#[test]
fn one_exchange_gives_the_same_tokens_in_every_shape() {
    let job = Job::new();
    let expected = job.show(chat(&["Name\n\nit", "Rosin"]));
    for row in [
        json!({"prompt": "Name\n\nit", "completion": "Rosin"}),
        json!({"Question ": "Name\n\nit", "ANSWER": "Rosin", "id": 7}),
        json!({"instruction": "Name", "input": "it", "output": "Rosin"}),
        json!({"instruction": "Name\n\nit", "input": "", "output": "Rosin", "text": "# Name\nit\n# Rosin"}),
        json!({"conversations": [{"from": "human", "value": "Name\n\nit"}, {"from": "gpt", "value": "Rosin"}], "tools": "[]"}),
        json!({"prompt": [{"role": "user", "content": "Name\n\nit"}], "completion": [{"role": "assistant", "content": "Rosin"}]}),
        json!({"messages": chat(&["Name\n\nit", "Rosin"])["messages"].to_string()}),
        json!({"dialog": chat(&["Name\n\nit", "Rosin"])["messages"]}),
        json!({"prompt": r#"[{"role": "user", "content": "Name\n\nit"}]"#, "completion": r#"[{"role":"assistant","content":"Rosin"}]"#}),
    ] {
        let dataset = job.encode(std::slice::from_ref(&row));
        assert_eq!((job.show_all(&dataset).concat(), codes(dataset.warnings())), (expected.clone(), vec![]), "{row}");
    }
    let history = json!({"history": [["Q", "A"]], "instruction": "R", "output": "B"});
    assert_eq!(job.show(history), job.show(chat(&["Q", "A", "R", "B"])));
}

#[test]
fn sharegpt_tool_calls_equal_openais() {
    let job = Job::new().data("chat_template", "chatml");
    let mut openai = call("f", json!({"a": 1}));
    openai["tools"] = json!([{"type": "function", "function": {"name": "f"}}]);
    let turns = json!([{"from": "human", "value": "Go"}, {"from": "function_call", "value": r#"{"name":"f","arguments":{"a":1}}"#}]);
    assert_eq!(job.show(json!({"conversations": turns, "tools": r#"[{"name": "f"}]"#})), job.show(openai));
}

#[test]
fn ready_tokens_keep_their_labels_and_lose_their_padding() {
    let job = Job::new();
    let row = json!({"input_ids": [0, 7, 8, 9, 10, 0], "labels": [-100, 7, -100, 9, -100, 0], "attention_mask": [0, 1, 1, 1, 1, 0]});
    let dataset = job.encode(&[row]);
    assert_eq!((dataset.sequence(0).tokens, dataset.sequence(0).trained), (&[7, 8, 9][..], &[false, false, true][..]));
    assert_eq!((dataset.tokens(), dataset.trained_tokens()), (3, 1));
    for labels in [json!([8, 9, -100]), json!([7, 8])] {
        assert_eq!(job.refusal(&[json!({"input_ids": [7, 8, 9], "labels": labels})]).code, "invalid_tokens");
    }
}

#[test]
fn no_field_is_ignored_in_silence() {
    let job = Job::new();
    for (row, code) in [
        (json!({"prompt": "Q", "completion": "A", "label": false}), "unused_column"),
        (json!({"question": "Q", "answer": "A", "solution": "Because"}), "unused_column"),
        (json!({"messages": chat(&["Q", "A"])["messages"], "response": "B"}), "unused_column"),
        (json!({"text": "Q", "label_id": 3}), "unused_column"),
        (json!({"text": "Q", "mood": "glad"}), "unused_column"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B"}), "preference_pairs"),
        (json!({"prompt": "Q", "Prompt": "R", "completion": "A"}), "duplicate_column"),
    ] {
        assert_eq!(job.refusal(&[row]).code, code);
    }
    assert_eq!(codes(job.encode(&[json!({"text": "Q", "language": "de"})]).warnings()), ["ignored_column"]);
    let mut row = chat(&["", "<|im_end|>A", "R"]);
    row["topic"] = "wood".into();
    row["messages"][0]["mood"] = "glad".into();
    let warned =
        ["empty_message", "unknown_message_field", "ignored_column", "unanswered_message", "special_token_in_message"];
    assert_eq!(codes(job.encode(&[row]).warnings()), warned);
}

#[test]
fn unknown_columns_come_with_a_mapping_that_works() {
    let row = json!({"id": 1, "Customer Message": "Q", "Größe": "R", "2nd line": "A"});
    let finding = Job::new().refusal(std::slice::from_ref(&row));
    assert_eq!(finding.code, "unknown_columns");
    let mapped = Job::new().paste(&finding).encode(&[row]);
    assert_eq!(mapped.fingerprint(), Job::new().encode(&[chat(&["Q\n\nR", "A"])]).fingerprint());
    assert!(mapped.warnings().is_empty());
    let pair = Job::new().refusal(&[json!({"source": "Q", "target": "A"})]);
    assert_contains(&pair.remedy, r#"{prompt: "{{ source }}", completion: "{{ target }}"}"#);
}

#[test]
fn columns_are_small_templates() {
    let job = |columns| Job::new().data("chat_template", "none").data("columns", columns);
    let row = json!({"text": "Q", "label": 1, "note": null});
    let columns =
        json!({"system": "S\n", "prompt": "{{ Text }}{{ note }}\n", "completion": "{{ ['no', 'yes'][label] }}"});
    assert_eq!(job(columns).show(row.clone()), "<s>S\nQ\n«yes</s>»");
    let refusal = |columns| job(columns).refusal(std::slice::from_ref(&row)).code;
    assert_eq!(refusal(json!({"prompt": "text", "completion": "label"})), "invalid_columns");
    assert_eq!(refusal(json!({"text": "{{ txet }}"})), "missing_column");
}

#[test]
fn all_findings_come_at_once_grouped_and_can_be_skipped() {
    let (good, empty) = (chat(&["Q", "A"]), chat(&["Q", " "]));
    let file = format!("{good}\n\n{empty}\n{{\"messages\": [\n{empty}\n{}\n{}\n", chat(&["Q"]), chat(&["R", "B"]));
    let findings = Job::new().read("train.jsonl", &file).unwrap_err();
    assert_eq!(
        findings.iter().map(place).collect::<Vec<_>>(),
        [("empty_answer", 3), ("invalid_json", 4), ("no_answer", 6)]
    );
    assert_eq!(findings[0].file.as_deref(), Some("train.jsonl"));
    assert_contains(&findings[0].message, "2 in all; also line 5");

    let skipping = Job::new().paste(&findings[0]);
    let kept = skipping.read("train.jsonl", &file).unwrap();
    assert_eq!((kept.len(), kept.sequence(0).row, kept.sequence(1).row), (2, 1, 6));
    assert_eq!(codes(kept.warnings()), codes(&findings));
    assert_eq!(codes(&skipping.read("train.jsonl", empty.to_string()).unwrap_err()), ["no_rows", "empty_answer"]);
}

#[test]
fn several_findings_offer_one_setting() {
    let rows = [call("f", json!({})), json!({"prompt": "#".repeat(300), "completion": "A"})];
    let findings = Job::new().max_seq_len(200).read("train.jsonl", json_lines(&rows)).unwrap_err();
    assert_eq!(Job::new().max_seq_len(200).paste(&findings[0]).encode(&rows).len(), 1);
}

#[test]
fn duplicates_and_overlap_are_counted() {
    let job = Job::new();
    let training = job.encode(&[chat(&["Q", "A"]), chat(&["R", "B"]), chat(&["Q", "A"])]);
    assert_contains(&training.warnings()[0].message, "1 of 3 rows repeat an earlier row exactly, as row 3 does row 1");
    let overlap = job.encode(&[chat(&["S", "C"]), chat(&["R", "B"])]).overlap_with(&training).unwrap();
    assert_contains(&overlap.message, "1 of 2 validation rows are also trained on, row 2 first");
    assert_eq!(job.encode(&[chat(&["S", "C"])]).overlap_with(&training), None);
}

#[test]
fn a_remedy_never_puts_the_answer_in_the_prompt() {
    let rows = [json!({"problem": "Q", "solution": "Because", "answer": "A", "label": "easy"})];
    let job = Job::new().paste(&Job::new().refusal(&rows));
    assert_eq!(job.show_all(&job.encode(&rows)), [Job::new().show(chat(&["Q", "Because\n\nA"]))]);
    assert_contains(&Job::new().refusal(&[json!({"data": [chat(&["Q", "A"])]})]).remedy, "save its list alone");
}

#[test]
fn a_column_may_have_the_name_of_a_function_of_jinjas() {
    let columns = json!({"prompt": "{{ namespace }}", "completion": "{{ range(size) | join }}"});
    let job = Job::new().data("chat_template", "none").data("columns", columns);
    assert_eq!(job.show(json!({"namespace": "Q", "size": 3})), "<s>Q«012</s>»");
}

#[test]
fn a_system_prompt_that_a_row_has_twice_is_read_once() {
    let mut row = chat(&["Q", "A"]);
    row["messages"].as_array_mut().unwrap().insert(0, json!({"role": "system", "content": "Be brief"}));
    row["system_prompt"] = "Be brief".into();
    assert_eq!(Job::new().show(row).matches("Be brief").count(), 1);
}

#[test]
fn no_part_of_a_message_is_lost_or_rounded() {
    let job = Job::new().data("chat_template", "plain");
    let mut row = chat(&["Q"]);
    let answer = json!({"role": "assistant", "content": "A", "reasoning_content": "", "reasoning": "Hm",
                        "tool_calls": [], "function_call": {"name": "plane", "arguments": r#"{"n": 6.022e23}"#}});
    row["messages"].as_array_mut().unwrap().push(answer);
    let text = job.show(row.clone());
    ["Hm", "plane", "6.022e+23"].iter().for_each(|part| assert_contains(&text, part));
    row["messages"][1]["reasoning_content"] = "Other".into();
    assert_contains(&job.refusal(&[row]).message, "both `reasoning_content` and `reasoning`");
    assert_contains(&job.refusal(&[call("f", json!(r#"{"n": [89014103211118510720]}"#))]).message, "digits");
}

#[test]
fn messages_as_text_are_never_trained_in_silence() {
    let (question, answer) = ("[{'role': 'user', 'content': 'Q'}]", "[{'content': 'A', 'role': 'assistant'}]");
    assert_contains(&Job::new().refusal(&[json!({"prompt": question, "completion": answer})]).remedy, "Python");
    let judged = Job::new().encode(&[json!({"prompt": question, "completion": "Polite"})]);
    assert_eq!(codes(judged.warnings()), ["messages_as_text"]);
}
