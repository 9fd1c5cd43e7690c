//! The jobs of `examples/`: each trains a tiny model of its architecture, and fits its card at full size.

use std::fs;
use std::path::Path;

use luthier_data::{InputFile, Slice};
use luthier_engine::{Job, TrainOptions, preflight};
use luthier_kernels::Precision;
use luthier_spec::device::{DeviceClass, DeviceProfile};
use luthier_spec::{DataSpec, JobSpec};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Recording, copy_of, cpu, edit_json, fixture, input, job_in, recipe_file};

/// The example's settings, on the model in `folder` and these files.
fn example(name: &str, folder: &TempDir, training_files: Vec<InputFile>) -> Job {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../examples/{name}.yaml"));
    let spec = JobSpec::from_yaml(&fs::read_to_string(path).unwrap()).unwrap();
    Job { spec, training_files, init_adapter: None, ..job_in(folder.path()) }
}

/// A JSON array.
fn file(folder: &TempDir, name: &str, rows: impl IntoIterator<Item = Value>) -> InputFile {
    fs::write(folder.path().join(name), Value::from_iter(rows).to_string()).unwrap();
    input(&folder.path().join(name))
}

fn alpaca(folder: &TempDir) -> Vec<InputFile> {
    let rows = [("Name a fruit.", "", "A pear."), ("Add them.", "2, 3", "5")];
    let row = |(instruction, input, output)| json!({"instruction": instruction, "input": input, "output": output});
    vec![file(folder, "alpaca.json", rows.map(row))]
}

fn on_cpu(job: &Job) -> Recording {
    Recording::of(job, cpu(Precision::F32), &TrainOptions::default())
}

fn on_turing(job: &Job) -> Recording {
    Recording::of(job, luthier_emulator::backend(75, Precision::F16), &TrainOptions::default())
}

fn assert_learns(run: &Recording) {
    let losses: Vec<f64> = run.metrics.iter().filter_map(|metrics| metrics.valid_loss).collect();
    assert!(losses.len() > 1 && losses.last() < losses.first(), "{losses:?}");
}

#[test]
fn phi_3_in_either_shape_goes_on_from_step_300_on_a_t4() {
    for model in ["phi3", "mistral-4bit"] {
        let folder = copy_of(model);
        edit_json(&folder.path().join("config.json"), |config| config["max_position_embeddings"] = 4096.into());
        let mut job = example("phi-3-mini-qlora", &folder, alpaca(&folder));
        job.spec.hyperparameters.max_steps = Some(301);
        // No epoch ends, so nothing is saved on the way.
        job.training_files = vec![job.training_files[0].clone(); 200];
        (job.spec.hyperparameters.batch_size, job.spec.checkpoint.every_steps) = (1, Some(300));
        let row = preflight(job.clone()).unwrap().training;
        assert!(row.sequence(0).trained[1..].iter().all(|&trained| trained));

        let elsewhere = on_cpu(&job);
        job.resume_from = Some(elsewhere.checkpoint(300).into());
        let here = on_turing(&job);
        assert_eq!(here.metrics.len(), 1);
        let (here, there) = (&here.metrics[0], &elsewhere.metrics[300]);
        assert_eq!((here.step, here.learning_rate), (there.step, there.learning_rate));
        assert!((here.train_loss - there.train_loss).abs() < 5e-3, "{model}: {here:?} against {there:?}");
        assert!(here.train_loss < elsewhere.metrics[0].train_loss - 0.5, "{model}: {here:?}");
    }
}

#[test]
fn mpt_trains_past_its_configured_length_and_is_evaluated_and_saved_each_epoch() {
    let folder = copy_of("mpt");
    let row = |length| [json!({"prompt": "long ".repeat(length), "completion": "It is."})];
    let mut job =
        example("mpt-7b-long", &folder, vec![file(&folder, "a.json", row(1220)), file(&folder, "b.json", row(9))]);
    job.validation_files = vec![file(&folder, "c.json", row(30))];
    assert!(preflight(job.clone()).unwrap().training.longest() > 6100);
    let run = on_cpu(&job);
    assert!(run.checkpoints.keys().eq(&[1, 2, 3]) && run.metrics.iter().all(|metrics| metrics.valid_loss.is_some()));
    assert!((run.metrics[2].learning_rate - 2e-4 * 2.0 / 50.0).abs() < 1e-15);
    assert_learns(&run);
}

#[test]
fn starcoder_trains_in_int8_on_full_blocks_and_marks_its_best_checkpoint() {
    let folder = copy_of("gpt_bigcode");
    let mut job = example("starcoder-int8", &folder, vec![input(&recipe_file("code.parquet"))]);
    job.spec.hyperparameters.max_seq_len = Some(64);
    job.spec.evaluation.every_steps = Some(1);
    let blocks = preflight(job.clone()).unwrap().training;
    assert!((0..blocks.len() - 1).all(|block| blocks.sequence(block).tokens.len() == 64));
    let run = on_cpu(&job);
    assert_learns(&run);
    assert_eq!(run.best.last(), run.checkpoints.keys().last());

    (job.spec.hyperparameters.batch_size, job.spec.hyperparameters.max_steps) = (1, Some(1));
    let [card, processor] = [on_turing(&job), on_cpu(&job)].map(|run| run.metrics[0].valid_loss.unwrap());
    assert!((card - processor).abs() < 5e-3, "{card} against {processor}");
}

#[test]
fn open_llama_trains_with_a_pad_token_past_its_embedding() {
    let folder = copy_of("llama");
    edit_json(&folder.path().join("tokenizer.json"), |tokenizer| {
        let added = tokenizer["added_tokens"].as_array_mut().unwrap();
        // The tokenizer has 259 tokens, and the embedding 301 rows.
        for id in 259..=301 {
            let mut token = added[0].clone();
            (token["id"], token["content"]) =
                (id.into(), if id == 301 { "[PAD]".into() } else { format!("<{id}>").into() });
            added.push(token);
        }
    });
    edit_json(&folder.path().join("tokenizer_config.json"), |config| {
        (config["pad_token"], config["chat_template"]) = ("[PAD]".into(), Value::Null);
    });
    let mut job = example("open-llama-7b", &folder, alpaca(&folder));
    assert_eq!(preflight(job.clone()).unwrap().encoder.chat().text_prompt("[PAD]").unwrap(), [301]);
    job.validation_files = job.training_files.clone();
    assert_learns(&on_cpu(&job));
}

#[test]
fn phi_1_trains_on_the_first_hundredth_of_text_with_blank_rows() {
    let folder = copy_of("phi");
    let lines = ["", " = A heading = \n", "", " A paragraph of some words . \n"];
    let rows = (0..800).map(|row| json!({"text": lines[row % 4]}));
    let slice = Some(Slice::parse(":1%", 0).unwrap());
    let mut job = example("phi-1-wikitext", &folder, vec![InputFile { slice, ..file(&folder, "train.json", rows) }]);
    assert_eq!(preflight(job.clone()).unwrap().training.len(), 4);
    job.validation_files = job.training_files.clone();
    assert_learns(&on_cpu(&job));
}

#[test]
fn each_fits_its_card_at_full_size_with_every_row_at_the_longest() {
    // MiB, somewhat under what each card has with error correction on.
    let t4 = ("T4", DeviceClass::Sm75, 14_900);
    let a10 = ("A10", DeviceClass::Sm80, 22_500);
    let rtx_8000 = ("RTX 8000", DeviceClass::Sm75, 45_500);
    for (name, model, (card, class, mib)) in [
        ("phi-3-mini-qlora", "phi-3-mini", t4),
        ("phi-3-mini-qlora", "phi-3-mini-mistral", t4),
        ("mpt-7b-long", "mpt-7b-instruct", a10),
        ("starcoder-int8", "starcoder", rtx_8000),
        ("open-llama-7b", "open-llama-7b", a10),
        ("phi-1-wikitext", "phi-1", t4),
    ] {
        let folder = copy_of("llama");
        fs::copy(fixture("full-size").join(format!("{model}.json")), folder.path().join("config.json")).unwrap();
        let mut job = example(name, &folder, Vec::new());
        let length = job.spec.hyperparameters.max_seq_len.unwrap();
        let row = |token: usize| json!({"input_ids": vec![token; length], "labels": vec![token; length]});
        (job.training_files, job.spec.data) = (vec![file(&folder, "full.json", (3..12).map(row))], DataSpec::default());
        let device =
            DeviceProfile { device: "cuda:1".into(), name: card.into(), class, memory_bytes: mib << 20, flops: 1e13 };
        let prepared = preflight(job).unwrap();
        let estimate = prepared.estimate(&device).unwrap_or_else(|finding| panic!("{model}: {finding}"));
        let least = prepared.needs().0[&class] >> 20;
        println!("{model} at {length} tokens: {} MiB planned, {least} at least, of {mib}", estimate.memory_bytes >> 20);
        assert!(estimate.memory_bytes <= device.memory_bytes && prepared.training.longest() == length);
    }
}
