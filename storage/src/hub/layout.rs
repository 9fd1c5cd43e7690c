//! Which of a dataset's files make which subset and split, by the rules that the Hub documents.

use std::collections::BTreeMap;

use luthier_spec::Finding;
use serde_json::Value;

use crate::source::{is_data, matches};

/// Where a split has several formats, the most frequent counts, and among equals the first.
const FORMATS: [&str; 13] =
    ["parquet", "jsonl", "ndjson", "json", "csv", "tsv", "arrow", "zip", "tar", "bz2", "xz", "xlsx", "txt"];
/// These hold data too, and only the Hub's converted copy of them can be read.
const FOREIGN: [&str; 6] = ["arrow", "zip", "tar", "bz2", "xz", "xlsx"];
const KEYWORDS: [(&str, &[&str]); 3] = [
    ("train", &["train", "training"]),
    ("validation", &["validation", "valid", "dev", "val"]),
    ("test", &["test", "testing", "eval", "evaluation"]),
];
const MAX_LISTED: usize = 30;

pub type Splits<'a> = BTreeMap<String, Vec<&'a str>>;

/// The splits of one subset. Empty unless all its files can be read. `configs` is that key of the README's header.
pub fn splits<'a>(files: &[&'a str], configs: &[Value], subset: Option<&str>) -> Result<Splits<'a>, Finding> {
    let data: Vec<&str> = files.iter().copied().filter(|file| format(file).is_some()).collect();
    let name = |config: &Value| config["config_name"].as_str().unwrap_or("default").to_owned();
    let mut splits = if !configs.is_empty() {
        let default = configs.iter().find(|config| config["default"] == true).map(name);
        let chosen = choose(configs.iter().map(name).collect(), subset, default)?;
        let config = configs.iter().find(|config| name(config) == chosen);
        config.map(|config| configured(&data, config)).unwrap_or_default()
    } else if let Some(mut subsets) = converted(&data) {
        let chosen = choose(subsets.keys().cloned().collect(), subset, None)?;
        subsets.remove(&chosen).unwrap_or_default()
    } else if data.iter().all(|file| !is_data(file) || is_foreign(file)) {
        Splits::new()
    } else {
        choose(vec!["default".into()], subset, None)?;
        by_names(&data, "")
    };
    let foreign = splits.values().flatten().any(|file| is_foreign(file));
    splits.retain(|_, files| !files.is_empty() && !foreign);
    Ok(splits)
}

pub fn split<'a>(splits: &Splits<'a>, name: &str) -> Result<Vec<&'a str>, Finding> {
    splits.get(name).cloned().ok_or_else(|| {
        let message = format!("The dataset has no split {name:?}. It has {}.", list(splits.keys()));
        let first = splits.keys().next().map_or("train", String::as_str);
        let remedy = format!("Name one in the URL, as in ?split={first} or ?split={first}[-10%:].");
        Finding::error("split_not_found", message, remedy)
    })
}

fn choose(names: Vec<String>, asked: Option<&str>, marked: Option<String>) -> Result<String, Finding> {
    let only = (names.len() == 1).then(|| names[0].clone());
    let wanted = asked.map(str::to_owned).or(marked).or(only).unwrap_or_else(|| "default".into());
    if names.contains(&wanted) {
        return Ok(wanted);
    }
    let lack = asked.map_or("no default subset".into(), |asked| format!("no subset {asked:?}"));
    let message = format!("The dataset has {lack}. It has {}.", list(names.iter()));
    Err(Finding::error("subset_not_found", message, format!("Name one in the URL, as in ?subset={}.", names[0])))
}

fn list<'a>(names: impl ExactSizeIterator<Item = &'a String>) -> String {
    let more = if names.len() > MAX_LISTED { ", ..." } else { "" };
    names.take(MAX_LISTED).map(|name| format!("{name:?}")).collect::<Vec<_>>().join(", ") + more
}

/// `data_files` is a pattern, a list of them, or a list of `{split, path}`. All start from `data_dir`.
fn configured<'a>(files: &[&'a str], config: &Value) -> Splits<'a> {
    let folder = config["data_dir"].as_str().unwrap_or_default().trim_start_matches("./").trim_matches(['/', '.']);
    let folder = if folder.is_empty() { String::new() } else { format!("{folder}/") };
    if config["data_files"].is_null() {
        return by_names(files, &folder);
    }
    let mut splits = Splits::new();
    for entry in one_or_many(&config["data_files"]) {
        let found = splits.entry(entry["split"].as_str().unwrap_or("train").to_owned()).or_default();
        for pattern in one_or_many(entry.get("path").unwrap_or(entry)).iter().filter_map(Value::as_str) {
            let pattern = pattern.trim_start_matches("./");
            found.extend(files.iter().filter(|file| file.strip_prefix(&folder).is_some_and(|at| matches(pattern, at))));
        }
    }
    splits
}

fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The converted branch holds `SUBSET/SPLIT/0000.parquet`. A split that was converted in part is `partial-SPLIT`.
fn converted<'a>(files: &[&'a str]) -> Option<BTreeMap<String, Splits<'a>>> {
    let mut subsets: BTreeMap<String, Splits> = BTreeMap::new();
    for &file in files {
        let [subset, split, name] = file.split('/').collect::<Vec<_>>()[..] else { return None };
        name.strip_suffix(".parquet")?.parse::<u32>().ok()?;
        let numbered = split.rsplit_once("-part").filter(|(_, part)| part.parse::<u32>().is_ok());
        let split = numbered.map_or(split, |(split, _)| split);
        subsets.entry(subset.into()).or_default().entry(split.into()).or_default().push(file);
    }
    Some(subsets).filter(|subsets| !subsets.is_empty())
}

/// The first rule that finds anything decides: numbered shards, folders' names, files' names, or all for training.
pub fn by_names<'a>(files: &[&'a str], folder: &str) -> Splits<'a> {
    let rules: [fn(&str) -> Vec<&str>; 4] = [
        |path| Vec::from_iter(sharded(path)),
        |path| named(path.rsplit_once('/').map_or("", |(folders, _)| folders)),
        |path| named(path.rsplit('/').next().unwrap_or(path)),
        |_| vec!["train"],
    ];
    let apply = |rule: fn(&str) -> Vec<&str>| {
        let mut splits = Splits::new();
        for &file in files {
            for split in file.strip_prefix(folder).filter(|path| is_data(path)).map(rule).unwrap_or_default() {
                splits.entry(split.to_owned()).or_default().push(file);
            }
        }
        splits
    };
    let mut splits = rules.into_iter().map(apply).find(|splits| !splits.is_empty()).unwrap_or_default();
    for files in splits.values_mut() {
        let count = |wanted: &&str| files.iter().filter(|file| format(file) == Some(wanted)).count();
        let main = FORMATS.into_iter().rev().max_by_key(count).map(reader);
        files.retain(|file| format(file).map(reader) == main);
    }
    splits
}

/// The split of `data/SPLIT-00000-of-00003.parquet`.
fn sharded(path: &str) -> Option<&str> {
    let (before, total) = path.strip_prefix("data/").filter(|name| !name.contains('/'))?.rsplit_once("-of-")?;
    let (split, index) = before.rsplit_once('-')?;
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    (is_number(index) && is_number(total.get(..5)?)).then_some(split)
}

/// The splits whose keywords stand in a name as whole words.
fn named(name: &str) -> Vec<&'static str> {
    let words: Vec<&str> = name.split(|c: char| "/-._ ".contains(c) || c.is_ascii_digit()).collect();
    let found = KEYWORDS.iter().filter(|(_, keywords)| keywords.iter().any(|keyword| words.contains(keyword)));
    found.map(|(split, _)| *split).collect()
}

/// `datasets` takes together all the files that one of its readers can.
fn reader(format: &str) -> &str {
    match format {
        "jsonl" | "ndjson" => "json",
        "tsv" => "csv",
        other => other,
    }
}

fn is_foreign(file: &str) -> bool {
    format(file).is_some_and(|format| FOREIGN.contains(&format))
}

fn format(file: &str) -> Option<&'static str> {
    let extension = file.rsplit('.').find(|extension| !["gz", "zst", "zstd"].contains(extension))?;
    FORMATS.into_iter().find(|format| extension.eq_ignore_ascii_case(format))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn shown(files: &str, configs: Value, subset: Option<&str>) -> String {
        let files: Vec<&str> = files.split(' ').collect();
        match splits(&files, configs.as_array().unwrap(), subset) {
            Ok(splits) => splits.iter().map(|(split, files)| format!("{split}: {}. ", files.join(" "))).collect(),
            Err(finding) => finding.message,
        }
    }

    #[test]
    fn names_tell_the_splits() {
        for (files, expected) in [
            ("README.md a.csv b.csv.gz notes.txt dataset_infos.json", "train: a.csv b.csv.gz. "),
            ("my_train_1.csv dev0.csv pretest.csv", "train: my_train_1.csv. validation: dev0.csv. "),
            ("x/training/test.csv eval-2/a.csv train.csv", "test: eval-2/a.csv. train: x/training/test.csv. "),
            ("data/a_b-00000-of-00001-f0.parquet train.csv", "a_b: data/a_b-00000-of-00001-f0.parquet. "),
            ("train.csv train.parquet .hidden/train.parquet", "train: train.parquet. "),
            (
                "en/train-part0/0000.parquet en/partial-x/0000.parquet",
                "partial-x: en/partial-x/0000.parquet. train: en/train-part0/0000.parquet. ",
            ),
            ("a.jsonl b.jsonl c.json d.csv", "train: a.jsonl b.jsonl c.json. "),
            ("load.py all.zip labels.txt", ""),
        ] {
            assert_eq!(shown(files, json!([]), None), expected);
        }
    }

    #[test]
    fn the_readme_tells_the_subsets() {
        let files = "a.csv b.csv de/test.csv de/train.csv";
        let listed = json!([{"split": "train", "path": ["b.csv", "a.*"]}, {"split": "extra", "path": "**/test.csv"}]);
        let mut configs = json!([
            {"config_name": "all", "data_files": "*.csv"},
            {"config_name": "listed", "data_files": listed},
            {"config_name": "de", "data_dir": "de"},
        ]);
        assert_eq!(shown(files, configs.clone(), Some("all")), "train: a.csv b.csv. ");
        assert_eq!(shown(files, configs.clone(), Some("listed")), "extra: de/test.csv. train: b.csv a.csv. ");
        assert_eq!(
            shown(files, configs.clone(), None),
            r#"The dataset has no default subset. It has "all", "listed", "de"."#
        );
        configs[2]["default"] = true.into();
        assert_eq!(shown(files, configs, None), "test: de/test.csv. train: de/train.csv. ");
    }
}
