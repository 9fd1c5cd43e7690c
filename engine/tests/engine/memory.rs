//! The memory plan gives up speed step by step, and never the result.

use std::path::Path;

use luthier_emulator::Emulator;
use luthier_engine::{Error, Job, Plan, TrainOptions, preflight};
use luthier_kernels::{Backend, Place, Precision};
use luthier_spec::device::{DeviceClass, DeviceProfile};
use luthier_spec::{Optimizer, Quantization};
use serde_json::{Value, json};

use crate::dpo::dpo_job;
use crate::support::{Recording, copy_of, cpu, edit_json, fixture, input, job, job_in};

fn plan(run: &Recording) -> Plan {
    serde_json::from_value(run.state()["progress"]["plan"].clone()).unwrap()
}

fn planned_bytes(run: &Recording) -> usize {
    run.start.as_ref().unwrap().planned_bytes as usize
}

/// One step of one row of 40 tokens or so, which no plan can split.
fn short_job() -> Job {
    let mut job = job("llama");
    job.spec.hyperparameters.batch_size = 1;
    job.spec.hyperparameters.max_steps = Some(1);
    job
}

/// A run under each plan, from the largest to the smallest, and the error that follows.
fn squeeze<B: Backend + 'static>(backend: impl Fn(Option<usize>) -> B) -> (Vec<Recording>, Error) {
    let mut runs: Vec<Recording> = Vec::new();
    loop {
        let memory_limit = runs.last().map(|run| planned_bytes(run) - 1);
        let mut run = Recording::default();
        match run.run(&short_job(), backend(memory_limit), &TrainOptions { memory_limit, ..TrainOptions::default() }) {
            Ok(_) => runs.push(run),
            Err(error) => return (runs, error),
        }
    }
}

#[test]
fn recomputation_changes_no_bit() {
    let (runs, error) = squeeze(|_| cpu(Precision::Bf16));
    let mut recomputed: Vec<_> = runs.iter().map(|run| plan(run).recomputed_layers).collect();
    recomputed.dedup();
    assert_eq!(recomputed, [0, 1, 2]);
    assert!(runs.iter().all(|run| run.adapter() == runs[0].adapter() && !plan(run).offload));
    assert!(matches!(error, Error::Refused(_)) && error.to_string().contains("It fits with"), "{error}");
}

#[test]
fn a_card_offloads_last_and_stays_within_each_plan() {
    // The card has no more memory than the limit, so a plan that promised too little would be replaced.
    let card = |limit: Option<usize>| Emulator::new(80).memory_bytes(limit.unwrap_or(1 << 30)).backend(Precision::Bf16);
    let (runs, _) = squeeze(card);
    let offloading = Vec::from_iter(runs.iter().map(plan).filter(|plan| plan.offload));
    assert!(plan(runs.last().unwrap()).offload && offloading.iter().all(|plan| plan.recomputed_layers == 2));
    assert_eq!([offloading[0].kept_inputs, offloading[1].kept_inputs], [1, 0]);
    assert!(runs.iter().all(|run| run.adapter() == runs[0].adapter() && run.notices.is_empty()));
}

#[test]
fn an_embedding_on_the_host_changes_no_bit() {
    // Its f32 weights are rounded on the host as the card would round them.
    let mut job = job("mistral-4bit");
    (job.spec.hyperparameters.batch_size, job.spec.hyperparameters.max_steps) = (1, Some(1));
    let run = |memory_limit| {
        let options = TrainOptions { memory_limit, ..TrainOptions::default() };
        Recording::of(&job, Emulator::new(80).backend(Precision::Bf16), &options)
    };
    let roomy = run(None);
    let tight = run(Some(planned_bytes(&roomy) - 1));
    assert!(!plan(&roomy).host_embedding && plan(&tight).host_embedding && tight.adapter() == roomy.adapter());
}

/// One step in nf4 with 8-bit moments, validation and samples: under a T4's smallest plan, and on the CPU in f32.
fn assert_the_smallest_plan_changes_only_rounding(mut job: Job, folder: &Path, [training, validation]: [Value; 2]) {
    let file = |name: &str, row: Value| {
        std::fs::write(folder.join(name), row.to_string()).unwrap();
        vec![input(&folder.join(name))]
    };
    (job.training_files, job.validation_files) = (file("long.jsonl", training), file("short.jsonl", validation));
    job.spec.quantization = Quantization::Nf4;
    (job.spec.hyperparameters.optimizer, job.spec.hyperparameters.max_steps) = (Optimizer::Adamw8bit, Some(1));
    (job.spec.evaluation.sample_prompts, job.spec.evaluation.sample_max_tokens) = (vec!["Hi".into()], 2);
    let roomy = Recording::of(&job, cpu(Precision::F32), &TrainOptions::default());

    let card = || Emulator::new(75).backend(Precision::F16);
    let within = |limit: usize| TrainOptions { memory_limit: Some(limit), ..TrainOptions::default() };
    let planned = |limit: usize| {
        let mut probe = Recording { stop_at_poll: Some(1), ..Recording::default() };
        probe.run(&job, card(), &within(limit)).ok().map(|_| planned_bytes(&probe))
    };
    let least = std::iter::successors(planned(usize::MAX), |bytes| planned(bytes - 1)).last().unwrap();
    let tight = Recording::of(&job, card(), &within(least));
    assert!(plan(&tight).offload && plan(&tight).mlp_rows.is_some(), "{:?}", plan(&tight));

    assert_eq!(tight.samples, roomy.samples);
    let (tight, roomy) = (&tight.metrics[0], &roomy.metrics[0]);
    let valid = tight.valid_loss.unwrap() - roomy.valid_loss.unwrap();
    let differences = [tight.train_loss - roomy.train_loss, valid, tight.grad_norm / roomy.grad_norm - 1.0];
    assert!(differences.iter().all(|difference| difference.abs() < 5e-3), "{tight:?} against {roomy:?}");
}

#[test]
fn dropout_and_samples_work_under_the_smallest_plan() {
    let copy = copy_of("llama");
    edit_json(&copy.path().join("start/adapter_config.json"), |config| config["lora_dropout"] = 0.25.into());
    let rows = [140, 14].map(|end| json!({"input_ids": Vec::from_iter(10..end)}));
    assert_the_smallest_plan_changes_only_rounding(job_in(copy.path()), copy.path(), rows);
}

#[test]
fn dpo_works_under_the_smallest_plan() {
    let pairs =
        [10, 1].map(|n| json!({"prompt": "Wood? ", "chosen": "Spruce. ".repeat(n), "rejected": "Tin. ".repeat(n)}));
    assert_the_smallest_plan_changes_only_rounding(dpo_job(), tempfile::tempdir().unwrap().path(), pairs);
}

#[test]
fn a_card_that_runs_out_of_memory_gets_a_smaller_plan() {
    let roomy = Recording::of(&short_job(), Emulator::new(80).backend(Precision::Bf16), &TrainOptions::default());
    let card = Emulator::new(80).refusing_beyond(planned_bytes(&roomy) - 200_000).backend(Precision::Bf16);
    let tight = Recording::of(&short_job(), card, &TrainOptions::default());
    assert_eq!(tight.notices[0].code, "replanned");
    assert!(plan(&tight).recomputed_layers > 0 && tight.adapter() == roomy.adapter());
}

#[test]
fn a_step_that_runs_out_of_memory_halfway_is_redone() {
    let roomy = Recording::of(&short_job(), Emulator::new(80).backend(Precision::Bf16), &TrainOptions::default());
    // By then backward has added to some gradients.
    let card = Emulator::new(80).failing_after_products(20).backend(Precision::Bf16);
    let redone = Recording::of(&short_job(), card, &TrainOptions::default());
    assert_eq!(redone.notices[0].code, "replanned");
    assert!(redone.adapter() == roomy.adapter());
}

#[test]
fn a_card_that_others_have_filled_is_worth_waiting_for() {
    let mut card = Emulator::new(80).memory_bytes(64 << 20).backend(Precision::Bf16);
    card.allocate(card.capacity().unwrap().free_bytes, Place::Device).unwrap();
    let error = Recording::default().run(&short_job(), card, &TrainOptions::default()).unwrap_err();
    assert!(matches!(error, Error::Busy(_)), "{error}");
}

#[test]
fn the_step_after_an_evaluation_that_ran_out_of_memory_fits_the_smaller_plan() {
    let copy = copy_of("llama");
    let row = |first: u32| json!({"input_ids": Vec::from_iter(first..first + 20)}).to_string();
    std::fs::write(copy.path().join("rows.jsonl"), [10, 50, 90].map(row).join("\n")).unwrap();
    let mut job = job_in(copy.path());
    job.validation_files = job.training_files.clone();
    job.spec.hyperparameters.max_steps = Some(2);
    job.spec.hyperparameters.batch_size = 3;
    // A step has 27 products, and its evaluation 14.
    let card = Emulator::new(80).failing_after_products(33).backend(Precision::Bf16);
    let run = Recording::of(&job, card, &TrainOptions::default());
    assert_eq!(run.notices[0].code, "replanned");
    assert!(plan(&run).tokens_per_pass < 57);
    assert!((run.metrics[0].valid_loss.unwrap() - run.metrics[1].train_loss).abs() < 1e-5);
}

fn card(class: DeviceClass, gib: u64) -> DeviceProfile {
    DeviceProfile { device: "cuda:0".into(), name: "the card".into(), class, memory_bytes: gib << 30, flops: 50e12 }
}

/// One row of this many tokens, for a published model's config.
fn full_size_job(model: &str, tokens: u32) -> (tempfile::TempDir, Job) {
    let copy = copy_of("llama");
    std::fs::copy(fixture("full-size").join(format!("{model}.json")), copy.path().join("config.json")).unwrap();
    let row = json!({"input_ids": Vec::from_iter((0..tokens).map(|at| 3 + at % 200))});
    std::fs::write(copy.path().join("rows.jsonl"), row.to_string()).unwrap();
    let mut job = Job { init_adapter: None, ..job_in(copy.path()) };
    job.spec.data.overlong = Some(luthier_spec::Overlong::Truncate);
    (copy, job)
}

#[test]
fn the_estimate_is_the_plan_that_training_takes() {
    let profile = DeviceProfile { device: "cpu".into(), ..card(DeviceClass::CpuBf16, 4) };
    let estimate = preflight(job("phi")).unwrap().estimate(&profile).unwrap();
    let planned = planned_bytes(&Recording::of(&job("phi"), cpu(Precision::Bf16), &TrainOptions::default()));
    assert_eq!(estimate.memory_bytes, planned as u64);

    let least = preflight(short_job()).unwrap().needs().0[&DeviceClass::CpuBf16];
    let (runs, _) = squeeze(|_| cpu(Precision::Bf16));
    assert_eq!(least, planned_bytes(runs.last().unwrap()) as u64);
}

#[test]
fn a_job_needs_only_devices_that_have_its_precision() {
    let mut job = job("gemma3");
    let on_turing = preflight(job.clone()).unwrap().estimate(&card(DeviceClass::Sm75, 16)).unwrap();
    assert_eq!(on_turing.precision, luthier_spec::Precision::F32);
    job.spec.precision = luthier_spec::Precision::Fp8;
    let prepared = preflight(job).unwrap();
    assert_eq!(Vec::from_iter(prepared.needs().0.into_keys()), [DeviceClass::Sm89]);
    assert_eq!(prepared.estimate(&card(DeviceClass::Sm80, 80)).unwrap_err().code, "unsupported_precision");
}

#[test]
fn the_change_that_a_refusal_names_makes_the_job_fit() {
    let (_folder, mut job) = full_size_job("llama-3.1-8b", 32_768);
    let card = card(DeviceClass::Sm80, 8);
    let prepared = preflight(job.clone()).unwrap();
    assert!(!prepared.needs().met_by(&card));
    let remedy = prepared.estimate(&card).unwrap_err().remedy;
    assert_eq!(remedy, "It fits with `quantization: nf4` and `hyperparameters: {max_seq_len: 8192}`.");

    job.spec.quantization = Quantization::Nf4;
    for (length, fits) in [(8192, true), (16_384, false)] {
        job.spec.hyperparameters.max_seq_len = Some(length);
        let prepared = preflight(job.clone()).unwrap();
        assert_eq!((prepared.needs().met_by(&card), prepared.estimate(&card).is_ok()), (fits, fits));
    }
}
