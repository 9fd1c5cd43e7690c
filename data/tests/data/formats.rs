use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

const TABLE: &str = "prompt,completion\n\"Größe, \"\"full\"\"\nor half?\",0042\nNA,2.50\n";

fn rows() -> [Value; 2] {
    [("Größe, \"full\"\nor half?", "0042"), ("NA", "2.50")].map(|(q, a)| json!({"prompt": q, "completion": a}))
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_same_tokens() {
    let job = Job::new();
    let expected = job.encode(&rows()).fingerprint();
    let (lines, windows) = (json_lines(&rows()), |text: &str| text.replace('\n', "\r\n"));
    let delimited = |by: &str| TABLE.replace(',', by).replace(&format!("Größe{by}"), "Größe,");
    let files: [(&str, Vec<u8>); _] = [
        ("a.jsonl", format!("\u{feff}{}\r\n\r\n", windows(&lines)).into()),
        ("a.jsonl", lines.replace("\"2.50\"", "2.50").trim_end().into()),
        ("a.jsonl", utf16(&windows(&lines), u16::to_le_bytes)),
        ("a.json", lines.clone().into()),
        ("upload", lines.clone().into()),
        ("a.json", format!("{:#}", json!(rows())).into()),
        ("a.jsonl", format!("{:#}\n{:#}", rows()[0], rows()[1]).into()),
        ("a.jsonl.gz", lines.split_inclusive('\n').flat_map(|line| gzip(line.as_bytes())).collect()),
        ("a.csv.zst", zstd::encode_all(TABLE.as_bytes(), 1).unwrap()),
        ("A.CSV", TABLE.trim_end().into()),
        ("a.csv", format!("\u{feff}{}", windows(TABLE)).into()),
        ("a.csv", TABLE.replace('\n', "\r").into()),
        ("a.csv", utf16(TABLE, u16::to_be_bytes)),
        ("a.csv", format!("sep=;\n{};\n;\n", delimited(";")).into()),
        ("a.csv", TABLE.replace("prompt,completion", " Prompt , COMPLETION,\n\n,").into()),
        (
            "a.csv",
            TABLE.replace("prompt,", "prompt, ").replace("\",0042", "\", \"0042\"").replace("NA,", "NA, ").into(),
        ),
        ("a.tsv", delimited("\t").into()),
        ("a.txt", utf16(&windows(&delimited("\t")), u16::to_le_bytes)),
    ];
    for (index, (name, bytes)) in files.into_iter().enumerate() {
        let dataset = job.read(name, bytes).unwrap_or_else(|findings| panic!("file {index}: {findings:?}"));
        assert_eq!((dataset.fingerprint(), codes(dataset.warnings())), (expected.clone(), vec![]), "file {index}");
    }
    for title in [
        "Workshop notes,\n,\n",
        "#TYPE System.Management.Automation.PSCustomObject\n",
        "Notes, May\n\n",
        "Questions\nText\n",
    ] {
        let dataset = job.read("a.csv", format!("{title}{TABLE}")).unwrap();
        assert_eq!((dataset.fingerprint(), codes(dataset.warnings())), (expected.clone(), vec!["title_skipped"]));
    }
}

#[test]
fn faults_in_a_file_name_their_line() {
    let files: [(&str, &[u8], (&str, u64)); _] = [
        ("a.csv", b"Title\r\n\r\nprompt,completion\r\n\"Q\r\nR\",A\r\n\r\n\"S\r\nT\",\r\n", ("empty_answer", 7)),
        ("a.csv", b"prompt,completion\nQ,A\nQ, and R,A\n", ("ragged_row", 3)),
        ("a.csv", b"prompt,completion\nQ,A\nprompt,completion\n", ("repeated_header", 3)),
        ("a.csv", b"prompt,completion\nQ,\"A\nR,B\n", ("invalid_csv", 2)),
        ("a.tsv", b"prompt\tcompletion\n\"Q\" she said\tA\n", ("invalid_csv", 2)),
        ("a.csv", b"prompt,completion\nQ,A\nGr\xf6\xdfe,A\n", ("invalid_encoding", 3)),
        ("a.csv", b"Q,A\nR,answer\nS,C\n", ("unknown_columns", 2)),
        ("a.csv", b"word\nspruce\nmaple\ntext\nebony\n", ("ambiguous_header", 4)),
        ("a.csv", b",text\nspam,Buy now\n", ("unused_column", 2)),
        ("a.txt", b"One\nGr\xf6\xdfe\n", ("invalid_encoding", 2)),
        ("a.json", b"[\n{\"text\": \"A\"},\n{\n\"text\": [1]\n}]", ("invalid_field", 3)),
        ("a.json", b"[\n{\"text\": \"A\"}\n{\"text\": \"B\"}]", ("invalid_json", 3)),
        ("a.jsonl", b"{\"text\": \"A\"}\n\"B\"", ("invalid_json", 2)),
        ("a.jsonl", b"\n", ("no_rows", 0)),
        ("a.csv", b"text\nA\0", ("unknown_format", 2)),
        ("a.csv", b",text,,url\n0,A,spam,B", ("unused_column", 2)),
        ("a.xlsx", b"PK\x03\x04", ("unknown_format", 0)),
        ("a.jsonl.gz", &gzip(b"{\"text\": \"A\"}")[..20], ("unreadable_file", 0)),
        ("a.parquet", b"PAR1\0\0", ("invalid_parquet", 0)),
    ];
    for (name, bytes, expected) in files {
        assert_eq!(place(&Job::new().read(name, bytes).unwrap_err()[0]), expected, "{}", bytes.escape_ascii());
    }
}

#[test]
fn spaces_around_a_cell_are_kept_and_pointed_out() {
    let job = Job::new().data("chat_template", "none");
    let dataset = job.read("a.csv", "prompt,completion\nQ, A").unwrap();
    assert_eq!(
        (job.show_all(&dataset), place(&dataset.warnings()[0])),
        (vec!["<s>Q« A</s>»".into()], ("padded_cell", 2))
    );
}

#[test]
fn a_text_file_is_one_document() {
    let job = Job::new();
    let dataset = job.read("notes.txt", "[Spruce]\r\n\r\nMaple, ebony\r\n").unwrap();
    assert_eq!(job.show_all(&dataset), ["<s>«[Spruce]\n\nMaple, ebony</s>»"]);
}

#[test]
fn parquet_rows_do_not_gain_each_others_fields() {
    let job = Job::new().data("chat_template", "plain");
    let expected = job.show_all(&job.encode(&[call("f", json!({"a": 1})), call("g", json!({"b": 2}))]));
    let file = std::fs::read(fixture("calls.parquet")).unwrap();
    for bytes in [gzip(&file), file] {
        assert_eq!(job.show_all(&job.read("upload", bytes).unwrap()), expected);
    }
}
