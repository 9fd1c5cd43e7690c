//! Slices, and what preflight shows of the data.

use std::fs;

use luthier_data::{InputFile, Slice, check_rows, first_rows};
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_slice_counts_rows_through_a_splits_files_as_datasets_does() {
    let job = Job::new();
    let texts = |numbers: std::ops::Range<u32>| numbers.map(|n| json!({"text": n.to_string()})).collect::<Vec<_>>();
    let files = [
        ("a.json", json!(texts(0..4)).to_string()),
        ("b.csv", "text\n4\n5\n".into()),
        ("c.jsonl", json_lines(&texts(6..10))),
    ];
    files.iter().for_each(|(name, text)| fs::write(job.model.path().join(name), text).unwrap());
    let taken = |slices: &[&str]| {
        let mut inputs = Vec::new();
        for (term, slice) in slices.iter().enumerate() {
            let slice = Some(Slice::parse(slice, term).unwrap());
            inputs.extend(
                files.iter().map(|(name, _)| InputFile { slice, ..InputFile::new(job.model.path().join(name), *name) }),
            );
        }
        match job.open().unwrap().encode(&inputs, None, &mut |_| {}) {
            Ok(dataset) => job.show_all(&dataset).concat().replace(|c: char| !c.is_ascii_digit(), ""),
            Err(findings) => findings.0[0].code.clone(),
        }
    };
    for (slice, expected) in [
        (":2", "01"),
        ("3:7", "3456"),
        ("-3:", "789"),
        ("8:99", "89"),
        (":25%", "01"),
        ("35%:-40%", "45"),
        (":1%", "no_rows"),
    ] {
        assert_eq!(taken(&[slice]), expected, "{slice}");
    }
    assert_eq!(taken(&[":1", ":1", "-1:"]), "009");
    for wrong in ["5", "a:b", ":101%", ":0.5%", "1:2:3"] {
        assert_eq!(Slice::parse(wrong, 0).unwrap_err().code, "invalid_source");
    }
    let parquet = InputFile { slice: Slice::parse("50%:", 0).ok(), ..InputFile::new(fixture("calls.parquet"), "a") };
    let job = job.data("chat_template", "plain");
    let shown = job.show_all(&job.open().unwrap().encode(&[parquet], None, &mut |_| {}).unwrap());
    assert!(matches!(&shown[..], [only] if only.contains("\"g\"")), "{shown:?}");
}

#[test]
fn blank_lines_of_raw_text_are_passed_over_and_counted() {
    let rows = ["", " = Spruce = \n", "", " \n", " A tree . \n"].map(|text| json!({"text": text}));
    for job in [Job::new(), Job::new().data("concatenate", true)] {
        let dataset = job.encode(&rows);
        assert_eq!(dataset.fingerprint(), job.encode(&[rows[1].clone(), rows[4].clone()]).fingerprint());
        assert_eq!((place(&dataset.warnings()[0]), dataset.is_raw_text()), (("blank_rows", 1), true));
        assert_contains(&dataset.warnings()[0].message, "3 in all");
    }
    assert_eq!(Job::new().refusal(&[json!({"text": "", "label": "tree"})]).code, "unused_column");
}

#[test]
fn only_a_model_that_extrapolates_takes_rows_past_its_context() {
    let mut job = Job::new().max_seq_len(300);
    job.limits.context = 100;
    let rows = [chat(&[&"#".repeat(200), "A"])];
    assert_eq!(job.refusal(&rows).code, "invalid_max_seq_len");
    job.limits.extrapolates = true;
    assert!(job.encode(&rows).longest() > 200);
}

#[test]
fn the_summary_counts_every_sequence_and_shows_whole_characters() {
    let job = Job::new().data("chat_template", "none").data("invalid_rows", "skip");
    let mut rows = vec![chat(&["弦", "🎻"]), chat(&["Q"]), chat(&["Q", &"#".repeat(3000)])];
    rows.extend((3..200).map(|len| json!({"input_ids": vec![7; len]})));
    let summary = job.encode(&rows).summary(&job.open().unwrap());
    assert_eq!((summary.rows, summary.sequences, summary.longest), (200, 199, 3003));
    let buckets: Vec<_> = summary.histogram.iter().map(|bucket| (bucket.from, bucket.to, bucket.sequences)).collect();
    assert_eq!((buckets.len(), buckets[0], buckets[6]), (7, (1, 500, 198), (3001, 3500, 1)));
    assert_eq!(
        json!(summary.samples[0].spans),
        json!([{"text": "<s>弦", "trained": false}, {"text": "🎻</s>", "trained": true}])
    );
    assert_eq!((summary.samples.len(), summary.samples[1].row), (3, 3));
    assert_contains(&summary.samples[1].spans[1].text, "[…1004 characters…]");
}

#[test]
fn rows_can_be_checked_and_shown_without_a_model() {
    let folder = tempfile::tempdir().unwrap();
    let file = InputFile::new(folder.path().join("rows"), "a.jsonl");
    let rows: Vec<Value> = (0..9).map(|n| json!({"Ask ": "Q", "tags": [n], "note": null})).collect();
    fs::write(&file.path, format!("{{\"broken\n{}", json_lines(&rows))).unwrap();
    let (spec, date) = (spec(json!({})), Default::default());
    let findings = check_rows(std::slice::from_ref(&file), &spec, date);
    assert_eq!(findings.iter().map(place).collect::<Vec<_>>(), [("invalid_json", 1), ("unknown_columns", 2)]);
    let shown = first_rows(&file, &spec, date).unwrap();
    assert_eq!(
        (json!(shown.columns), json!(shown.rows[3]), shown.rows.len()),
        (json!(["Ask ", "tags", "note"]), json!(["Q", "[3]", ""]), 4)
    );
}
