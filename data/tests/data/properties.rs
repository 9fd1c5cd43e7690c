//! Seeded random inputs.

use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::*;

const PARTS: &[&str] = &[
    "a",
    "hi",
    "Answer:",
    "Spruce",
    "user",
    "assistant",
    " ",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\t",
    ".",
    ",",
    ";",
    "\"",
    "'s",
    "1",
    "90817",
    "é",
    "e\u{301}",
    "弦",
    "🎻",
    "\u{a0}",
    "{{",
    "\\",
];

/// Never blank.
fn text(random: &mut StdRng) -> String {
    let mut parts: Vec<&str> = (0..random.random_range(0..12)).map(|_| *PARTS.choose(random).unwrap()).collect();
    parts.insert(random.random_range(0..=parts.len()), "x");
    parts.concat()
}

#[test]
fn remembered_words_give_the_librarys_tokens() {
    let mut random = StdRng::seed_from_u64(1);
    let texts: Vec<String> = (0..500).map(|_| [text(&mut random), text(&mut random)].join("<|call|>")).collect();
    let rows: Vec<Value> = texts.iter().map(|text| json!({"text": text})).collect();
    let bytes =
        |regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": regex});
    let then = |first, second| json!({"type": "Sequence", "pretokenizers": [first, second]});
    let split = |digits| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        then(
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            bytes(false),
        )
    };
    let digits = then(json!({"type": "Digits", "individual_digits": true}), bytes(true));
    for pre_tokenizer in [bytes(true), bytes(false), digits, split("{1,3}"), split("")] {
        let job = Job::new().config("tokenizer_class", "TokenizersBackend").edit(
            "tokenizer.json",
            "pre_tokenizer",
            pre_tokenizer,
        );
        let job = job.edit("tokenizer.json", "normalizer", json!({"type": "NFC"}));
        let library = tokenizers::Tokenizer::from_file(job.model.path().join("tokenizer.json")).unwrap();
        let dataset = job.encode(&rows);
        for (index, text) in texts.iter().enumerate() {
            let expected = library.encode(format!("{text}</s>"), true).unwrap();
            assert_eq!(dataset.sequence(index).tokens, expected.get_ids(), "{text:?}");
        }
    }
}

#[test]
fn remembered_pieces_give_the_librarys_tokens() {
    let mut random = StdRng::seed_from_u64(5);
    let joints = ["<s>", "<|end|>", "<b>", " the top is ", "▁", " <pad> "];
    let mut text = || [text(&mut random), text(&mut random)].join(joints.choose(&mut random).unwrap());
    let texts: Vec<String> = (0..200).map(|_| text()).collect();
    for (job, case) in crate::tokenizers::cases().1 {
        let (encoder, exported) = (job.open().unwrap(), tempfile::tempdir().unwrap());
        encoder.chat().save(exported.path()).unwrap();
        let library = tokenizers::Tokenizer::from_file(exported.path().join("tokenizer.json")).unwrap();
        for text in &texts {
            let expected = library.encode(text.as_str(), true).unwrap();
            let setup = [&case["vocabulary"], &case["model_type"], &case["config"]];
            assert_eq!(encoder.chat().text_prompt(text).unwrap(), expected.get_ids(), "{text:?} {setup:?}");
        }
    }
}

#[test]
fn exactly_the_answers_are_trained() {
    let mut random = StdRng::seed_from_u64(2);
    let job = Job::new()
        .data("chat_template", CHATML.replace("+ '\n'", "+ '<|call|>'").replace("assistant\n", "assistant<|call|>"));
    let mut conversation = || (0..2 * random.random_range(1..5)).map(|_| text(&mut random)).collect::<Vec<_>>();
    let conversations: Vec<_> = (0..500).map(|_| conversation()).collect();
    let rows: Vec<_> =
        conversations.iter().map(|texts| chat(&texts.iter().map(String::as_str).collect::<Vec<_>>())).collect();
    let expected = conversations.iter().map(|texts| {
        let turn = |pair: &[String]| {
            format!(
                "<|im_start|>user<|call|>{}<|im_end|>\n<|im_start|>assistant<|call|>«{}<|im_end|>»",
                pair[0], pair[1]
            )
        };
        texts.chunks(2).map(turn).collect::<Vec<_>>().join("\n")
    });
    assert_eq!(job.show_all(&job.encode(&rows)), expected.collect::<Vec<_>>());
}

#[test]
fn tables_and_json_agree_on_any_cells() {
    let mut random = StdRng::seed_from_u64(3);
    let job = Job::new();
    for delimiter in b",;\t|".repeat(8) {
        let cells: Vec<[String; 2]> = (0..100).map(|_| [text(&mut random), text(&mut random)]).collect();
        let rows: Vec<Value> = cells.iter().map(|[q, a]| json!({"prompt": q, "completion": a})).collect();
        let mut table = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
        table.write_record(["prompt", "completion"]).unwrap();
        cells.iter().for_each(|cells| table.write_record(cells).unwrap());
        let expected = job.encode(&rows).fingerprint();
        assert_eq!(job.read("a.csv", table.into_inner().unwrap()).unwrap().fingerprint(), expected);
        assert_eq!(job.read("a.json", format!("{:#}", json!(rows))).unwrap().fingerprint(), expected);
    }
}

#[test]
fn a_damaged_file_gives_sound_sequences_or_a_finding() {
    let mut random = StdRng::seed_from_u64(4);
    let job = Job::new().data("chat_template", "plain");
    let rows = [call("f", json!({"a": 1})), chat(&["Größe", "<think>Hm</think>A"])];
    let files = [
        ("a.jsonl", json_lines(&rows).into_bytes()),
        ("a.json", format!("{:#}", json!(rows)).into_bytes()),
        ("a.csv", "Title\nprompt,completion\n\"Größe\n?\",A\n".into()),
        ("a.parquet", std::fs::read(fixture("calls.parquet")).unwrap()),
    ];
    for (name, file) in files.iter().cycle().take(600) {
        let mut damaged = file.clone();
        *damaged.choose_mut(&mut random).unwrap() = random.random();
        match job.read(name, damaged) {
            Ok(dataset) => {
                let mut masks = (0..dataset.len()).map(|index| dataset.sequence(index).trained);
                assert!(masks.all(|mask| matches!(mask, [false, .., true])));
            }
            Err(findings) => assert_eq!(findings[0].file.as_deref(), Some(*name)),
        }
    }
}
