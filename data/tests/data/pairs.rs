use serde_json::{Value, json};

use crate::support::*;

fn dpo() -> Job {
    Job::new().method("dpo")
}

fn turns(texts: &[&str]) -> Value {
    chat(texts)["messages"].clone()
}

fn answer(text: &str) -> Value {
    json!([{"role": "assistant", "content": text}])
}

#[test]
fn one_pair_gives_the_same_tokens_in_every_form() {
    let expected = Job::new().show_all(&Job::new().encode(&[chat(&["Q", "Good"]), chat(&["Q", "Bad"])]));
    let said = |from, value| json!({"from": from, "value": value});
    let input = json!({"messages": turns(&["Q"]), "tools": [], "parallel_tool_calls": true});
    let (good, bad) = (turns(&["Q", "Good"]), turns(&["Q", "Bad"]));
    for row in [
        json!({"input": input, "preferred_output": answer("Good"), "non_preferred_output": answer("Bad")}),
        json!({"prompt": "Q", "chosen": "Good", "rejected": "Bad"}),
        json!({"system": "", "Question": "Q", "Chosen": "Good", "Rejected": "Bad"}),
        json!({"prompt": turns(&["Q"]), "chosen": answer("Good"), "rejected": answer("Bad")}),
        json!({"chosen": good, "rejected": bad}),
        json!({"prompt": "Q", "chosen": good.to_string(), "rejected": bad.to_string()}),
        json!({"prompt": "Q", "chosen": good, "rejected": bad, "messages": good}),
        json!({"conversations": [said("human", "Q")], "chosen": said("gpt", "Good"), "rejected": said("gpt", "Bad")}),
    ] {
        let dataset = dpo().encode(std::slice::from_ref(&row));
        assert_eq!(
            (dataset.len(), dpo().show_all(&dataset), codes(dataset.warnings())),
            (1, expected.clone(), vec![]),
            "{row}"
        );
        assert_contains(&Job::new().refusal(&[row]).remedy, "`method: {type: dpo}`");
    }
    assert_eq!(dpo().show_all(&dpo().read("a.csv", "prompt;chosen;rejected\nQ;Good;Bad").unwrap()), expected);
}

#[test]
fn only_what_follows_the_shared_prompt_is_trained() {
    let job = dpo().data("chat_template", "none");
    let row = json!({"chosen": turns(&["Q ", "A", " R", " hi"]), "rejected": turns(&["Q ", "A", " R", " no"])});
    assert_eq!(job.show(row), "<s>Q A R« hi</s>»<s>Q A R« no</s>»");
    assert_eq!(
        job.show(json!({"chosen": "Q: 1 then", "rejected": "Q: 2", "set": "b"})),
        "<s>Q: «1 then</s>»<s>Q: «2</s>»"
    );

    // The space joins one answer and not the other.
    let dataset = job.encode(&[json!({"prompt": "Answer: ", "chosen": "hi", "rejected": "#"})]);
    assert_eq!(job.show_all(&dataset), ["<s>Answer:« hi</s>»", "<s>Answer:« #</s>»"]);
    let [chosen, rejected] = dataset.pair(0);
    assert_eq!((chosen.tokens.len() + rejected.tokens.len()) as u64, dataset.tokens());
}

#[test]
fn rows_that_are_no_sound_pairs_are_refused() {
    for (row, code) in [
        (chat(&["Q", "A"]), "not_a_pair"),
        (json!({"prompt": "Q", "chosen": "A"}), "empty_answer"),
        (json!({"prompt": "Q", "chosen": answer("A"), "rejected": answer(" ")}), "empty_answer"),
        (json!({"prompt": "", "chosen": "A", "rejected": "B"}), "empty_prompt"),
        (json!({"chosen": answer("A"), "rejected": answer("B")}), "empty_prompt"),
        (json!({"chosen": turns(&["Q", "A"]), "rejected": turns(&["R", "B"])}), "invalid_pair"),
        (json!({"chosen": "Spruce", "rejected": "Oak"}), "empty_prompt"),
        (json!({"prompt": "Other", "chosen": turns(&["Q", "A"]), "rejected": turns(&["Q", "B"])}), "unused_column"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B", "context": "C", "image": "top.png"}), "unused_column"),
    ] {
        assert_eq!(dpo().refusal(std::slice::from_ref(&row)).code, code, "{row}");
    }
    let same = json!({"prompt": "Q", "chosen": "A", "rejected": "A"});
    assert_eq!(codes(dpo().encode(&[same.clone(), same]).warnings()), ["identical_answers", "duplicate_rows"]);
}

#[test]
fn either_answer_of_a_pair_gets_its_warnings_and_the_prompt_its_own_once() {
    let warnings = |prompt: Value, [chosen, rejected]: [Value; 2]| {
        let dataset = dpo().encode(&[json!({"prompt": prompt, "chosen": chosen, "rejected": rejected})]);
        dataset.warnings().to_vec()
    };
    let odd = json!([{"role": "assistant", "content": "A</s>B", "mood": "glad"}]);
    let of_chosen = warnings(turns(&["Q"]), [odd.clone(), answer("C")]);
    assert_eq!(codes(&of_chosen), ["unknown_message_field", "special_token_in_message"]);
    assert_eq!(warnings(turns(&["Q"]), [answer("C"), odd]), of_chosen);
    let of_prompt = warnings(turns(&["Q</s>"]), [answer("A"), answer("B")]);
    assert_eq!(of_prompt, Job::new().encode(&[chat(&["Q</s>", "A"])]).warnings());
}

#[test]
fn other_columns_come_with_a_mapping_that_works() {
    let expected = dpo().encode(&[json!({"prompt": "A long post", "chosen": "In short A", "rejected": "In short B"})]);
    for rows in [
        [json!({"id": "7", "ask": "A long post", "better": "In short A", "worse": "In short B"})],
        [json!({"post": "A long post", "chosen": "In short A", "rejected": "In short B", "score": "8.5"})],
    ] {
        assert_eq!(dpo().paste(&dpo().refusal(&rows)).encode(&rows).fingerprint(), expected.fingerprint());
    }
}

#[test]
fn a_mapping_must_suit_the_method() {
    let mapping = |parts: &[&str]| parts.iter().map(|part| (*part, "{{ a }}")).collect::<Value>();
    for (job, parts) in [
        (dpo(), &["prompt", "completion"][..]),
        (dpo(), &["prompt", "chosen"]),
        (Job::new(), &["prompt", "chosen", "rejected"]),
        (Job::new(), &["prompt", "completion", "text"]),
        (Job::new(), &["system", "text"]),
    ] {
        assert_eq!(job.data("columns", mapping(parts)).refusal(&[json!({"a": "A"})]).code, "invalid_columns");
    }
}

#[test]
fn a_pair_is_dropped_whole_and_cut_side_by_side() {
    let pair = |rejected: &str| json!({"prompt": "Q", "chosen": "A", "rejected": rejected});
    let rows = [pair(&"#".repeat(80)), pair("B")];
    let job = || dpo().max_seq_len(64);
    assert_eq!(place(&job().refusal(&rows)), ("row_too_long", 1));
    let dropped = job().data("overlong", "drop").encode(&rows);
    assert_eq!((dropped.len(), dropped.pair(0).map(|side| side.row)), (1, [2, 2]));
    let cut = job().data("overlong", "truncate").encode(&rows);
    assert_eq!((cut.pair(0)[0].tokens, cut.pair(0)[1].tokens.len()), (dropped.pair(0)[0].tokens, 64));
}
