//! Accuracies, sample answers and early stopping.

use luthier_engine::{Job, TrainOptions, preflight};
use luthier_kernels::Precision;
use luthier_spec::Sample;
use serde_json::json;
use tempfile::TempDir;

use crate::resume::{assert_resumes_exactly, long_job};
use crate::support::{Recording, cpu, input, job};

const FACTS: [(&str, &str); 3] = [("sky", "blue"), ("grass", "green"), ("snow", "white")];

/// A job that learns the facts by heart, and is validated on `validation`.
fn facts_job(folder: &TempDir, validation: &[(&str, &str)]) -> Job {
    let file = |name, rows: &[(&str, &str)]| {
        let row = |(prompt, completion): &(_, _)| format!("{}\n", json!({"prompt": prompt, "completion": completion}));
        std::fs::write(folder.path().join(name), rows.iter().map(row).collect::<String>()).unwrap();
        vec![input(&folder.path().join(name))]
    };
    let (training_files, validation_files) = (file("train.jsonl", &FACTS), file("valid.jsonl", validation));
    let mut job = Job { training_files, validation_files, init_adapter: None, ..job("llama") };
    job.spec = luthier_spec::JobSpec::new("tiny", "train.jsonl");
    job.spec.hyperparameters.max_steps = Some(120);
    job.spec.hyperparameters.learning_rate = 0.01;
    job
}

#[test]
fn samples_and_accuracies_show_what_was_learned() {
    let folder = TempDir::new().unwrap();
    let mut job = facts_job(&folder, &[FACTS[0], FACTS[1], FACTS[2], ("sky", "blux")]);
    job.spec.evaluation.every_steps = Some(60);
    job.spec.evaluation.sample_prompts = FACTS.map(|(prompt, _)| prompt.into()).into();
    job.spec.evaluation.sample_max_tokens = 9;
    let run = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());

    assert!(run.samples.iter().map(|(step, _)| *step).eq([0, 60, 120]));
    let facts = FACTS.map(|(prompt, answer)| Sample { prompt: prompt.into(), answer: answer.into() });
    assert_ne!(run.samples[0].1, facts);
    assert_eq!(run.samples[2].1, facts);
    let last = run.metrics.last().unwrap();
    assert_eq!(last.valid_exact_match, Some(0.75));
    // Of 22 tokens only the x is wrong, and perhaps the end of the turn after it.
    assert!([20.0, 21.0].map(|right| Some(right / 22.0)).contains(&last.valid_mean_token_accuracy), "{last:?}");
}

#[test]
fn evaluating_changes_no_trained_bit() {
    let mut plain = long_job();
    plain.spec.evaluation = <_>::default();
    plain.spec.hyperparameters.batch_size = 15;
    plain.spec.lora.dropout = 0.1;
    // A step takes two passes, and this row needs a pass that would hold them both.
    let folder = TempDir::new().unwrap();
    let long_row = facts_job(&folder, &[(&"x".repeat(1500), "y")]).validation_files;
    let mut watched = Job { validation_files: long_row, ..plain.clone() };
    watched.spec.evaluation.every_steps = Some(1);
    watched.spec.evaluation.early_stopping_patience = Some(100);
    watched.spec.evaluation.sample_prompts = vec!["A prompt of several pieces. ".repeat(10)];
    watched.spec.evaluation.sample_max_tokens = 3;
    let [plain, watched] = [plain, watched].map(|job| Recording::of(&job, cpu(Precision::Bf16), &<_>::default()));
    assert_eq!((plain.samples.len(), watched.samples.len()), (0, 4));
    assert!(plain.start.as_ref().unwrap().tokens_per_pass < plain.metrics[0].tokens as usize - 15);
    assert!(plain.adapter() == watched.adapter());
}

#[test]
fn a_resumed_run_gives_each_evaluation_its_samples() {
    let mut job = long_job();
    job.spec.evaluation.sample_prompts = vec!["Hello".into()];
    job.spec.evaluation.sample_max_tokens = 4;
    assert_eq!(assert_resumes_exactly(&job, 19).samples.len(), 6);
}

#[test]
fn a_run_out_of_patience_ends_with_its_best_checkpoint() {
    let folder = TempDir::new().unwrap();
    let mut job = facts_job(&folder, &[("sky", "grey"), ("snow", "beige")]);
    job.spec.evaluation.every_steps = Some(2);
    job.spec.evaluation.early_stopping_patience = Some(3);
    job.spec.checkpoint.every_steps = Some(1);
    let mut run = Recording::default();
    let outcome = run.run(&job, cpu(Precision::F32), &TrainOptions::default()).unwrap();

    let losses = run.metrics.iter().filter_map(|metrics| Some((metrics.step, metrics.valid_loss?)));
    let (best, _) = losses.min_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
    assert_eq!((outcome.finished, outcome.stopped_early, run.best.last()), (true, Some(best), Some(&best)));
    assert_eq!((run.metrics.len() as u64, &*run.notices[0].code), (best + 6, "early_stopped"));

    // Patience is counted across a resume, and a run that has ended stays so.
    for (from, steps) in [(best + 3, 3), (best + 6, 0)] {
        let options = TrainOptions { resume: Some(run.checkpoint(from).into()), ..TrainOptions::default() };
        let mut resumed = Recording::default();
        assert_eq!(resumed.run(&job, cpu(Precision::F32), &options).unwrap().stopped_early, Some(best));
        assert_eq!(resumed.metrics.len(), steps);
    }

    // A service tells an early stop by the steps that were left, so with none left it must not be one.
    (job.spec.hyperparameters.learning_rate, job.spec.hyperparameters.max_steps) = (0.0, Some(8));
    let mut whole = Recording::default();
    assert_eq!(whole.run(&job, cpu(Precision::F32), &TrainOptions::default()).unwrap().stopped_early, None);
    assert_eq!((whole.state()["progress"]["stale_evaluations"].as_u64(), whole.notices.len()), (Some(3), 0));
}

#[test]
fn a_job_of_many_epochs_keeps_only_some_of_them() {
    let folder = TempDir::new().unwrap();
    let mut job = Job { validation_files: Vec::new(), ..facts_job(&folder, &[]) };
    (job.spec.hyperparameters.max_steps, job.spec.checkpoint.every_steps) = (Some(202), Some(1000));
    let run = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());
    assert!(run.checkpoints.into_keys().eq((3..202).step_by(3).chain([202])));
}

#[test]
fn a_sample_prompt_past_the_context_is_refused_before_training() {
    let mut job = job("llama");
    job.spec.evaluation.sample_prompts = vec!["x".repeat(3000)];
    let error = preflight(job).err().unwrap().to_string();
    assert!(error.contains("must fit in 2048"), "{error}");
}
