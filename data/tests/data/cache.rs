use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use luthier_data::{Dataset, InputFile};
use serde_json::json;
use tempfile::TempDir;

use crate::support::*;

struct Cache {
    folder: TempDir,
}

impl Cache {
    fn new() -> Self {
        let cache = Self { folder: TempDir::new().unwrap() };
        cache.write("A");
        cache
    }

    fn write(&self, answer: &str) {
        let rows = [chat(&["Q", answer]), chat(&["Q", answer]), json!({"text": "#".repeat(99), "url": "u"})];
        fs::write(self.folder.path().join("rows"), json_lines(&rows)).unwrap();
    }

    /// Also says whether the rows were read.
    fn encode(&self, job: &Job) -> (Dataset, bool) {
        let (files, mut read) = ([InputFile::new(self.folder.path().join("rows"), "a.jsonl")], false);
        let tokens = self.folder.path().join("tokens");
        (job.open().unwrap().encode(&files, Some(&tokens), &mut |_| read = true).unwrap(), read)
    }

    fn entries(&self) -> Vec<PathBuf> {
        fs::read_dir(self.folder.path().join("tokens")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

#[test]
fn the_same_rows_are_read_once_even_after_the_limit_is_resolved() {
    let (cache, job) = (Cache::new(), Job::new());
    let (made, read) = cache.encode(&job);
    assert!(read);
    let encoder = job.open().unwrap();
    for again in [Job::new(), Job::new().max_seq_len(made.longest())] {
        let (found, read) = cache.encode(&again);
        assert!(!read);
        assert_eq!((found.fingerprint(), found.warnings()), (made.fingerprint(), made.warnings()));
        assert_eq!((found.summary(&encoder), job.show_all(&found)), (made.summary(&encoder), job.show_all(&made)));
    }
}

#[test]
fn whatever_could_change_the_tokens_is_a_miss() {
    let cache = Cache::new();
    let mut small = Job::new();
    small.limits.embedding_rows = 400;
    let own_template = Job::new();
    fs::write(own_template.model.path().join("chat_template.jinja"), template("inst")).unwrap();
    let mut tomorrow = Job::new();
    tomorrow.date = tomorrow.date.succ_opt().unwrap();
    let jobs = [
        tomorrow,
        Job::new().data("chat_template_kwargs", json!({"enable_thinking": false})),
        Job::new().max_seq_len(50).data("overlong", "drop"),
        Job::new().max_seq_len(50),
        Job::new(),
        Job::new().max_seq_len(60),
        Job::new().data("train_on", "all"),
        Job::new().config("eos_token", "<|im_end|>"),
        Job::on("metaspace"),
        own_template,
        small,
    ];
    for expected in [true, false] {
        assert_eq!(jobs.each_ref().map(|job| cache.encode(job).1), [expected; 11]);
    }
    cache.write("B");
    assert!(cache.encode(&Job::new()).1);
}

#[test]
fn a_damaged_entry_is_made_again() {
    let (cache, job) = (Cache::new(), Job::new());
    let expected = job.show_all(&cache.encode(&job).0);
    let entry = cache.entries().remove(0);
    let sound = fs::read(&entry).unwrap();
    for at in (0..sound.len()).step_by(23) {
        let mut flipped = sound.clone();
        flipped[at] ^= 1;
        for damaged in [&flipped[..], &sound[..at]] {
            fs::write(&entry, damaged).unwrap();
            let (dataset, read) = cache.encode(&job);
            assert!(read && job.show_all(&dataset) == expected && fs::read(&entry).unwrap() == sound, "byte {at}");
        }
    }
}

#[test]
fn writers_at_once_leave_one_sound_entry() {
    let (cache, job) = (Cache::new(), Job::new());
    std::thread::scope(|scope| {
        let threads = [(); 6].map(|()| scope.spawn(|| job.show_all(&cache.encode(&job).0)));
        let all = threads.map(|thread| thread.join().unwrap());
        assert!(all.iter().all(|shown| *shown == all[0]));
    });
    assert_eq!((cache.entries().len(), cache.encode(&job).1), (1, false));
}

#[test]
fn idle_entries_go_and_so_do_the_oldest_past_the_size_limit() {
    let cache = Cache::new();
    let tokens = cache.folder.path().join("tokens");
    fs::create_dir(&tokens).unwrap();
    for (name, gibibytes, hours) in
        [("new.tokens", 9, 1), ("old.tokens", 9, 2), ("dead.partial", 0, 2), ("live.partial", 0, 0)]
    {
        plant(&tokens.join(name), gibibytes, hours);
    }
    let left = || ["new.tokens", "old.tokens", "dead.partial", "live.partial"].map(|name| tokens.join(name).exists());
    cache.encode(&Job::new());
    assert_eq!(left(), [true, false, false, true]);
    plant(&tokens.join("new.tokens"), 0, 8 * 24);
    cache.encode(&Job::on("metaspace"));
    assert_eq!(left(), [false, false, false, true]);
}

/// A sparse file, which takes no room.
fn plant(path: &Path, gibibytes: u64, hours: u64) {
    let file = File::create(path).unwrap();
    file.set_len(gibibytes << 30).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(hours * 3600)).unwrap();
}
