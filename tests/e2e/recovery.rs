//! Whatever happens to a job, it ends with an unbroken run's adapter, and with each step once in its history.

use std::fs;
use std::path::PathBuf;

use luthier_spec::Status;
use nix::sys::signal::{Signal, kill};
use serde_json::json;

use crate::support::hub::{Fault, StandIn};
use crate::support::process::{Run, has_ended};
use crate::support::service::Service;
use crate::support::workspace::{LONG_JOB_STEPS, Workspace, rows, unbroken_long_job};
use crate::support::{assert_mentions, damage, eventually};

/// More than a checkpoint's worth.
const STEPS: u64 = 70;

fn stored(workspace: &Workspace, pattern: &str) -> Vec<PathBuf> {
    luthier_storage::find_files(&workspace.path("data/storage/projects"), pattern.as_ref()).unwrap()
}

async fn checkpoint_steps(service: &Service, id: &str) -> Vec<u64> {
    service.client.checkpoints(id).await.unwrap().iter().map(|checkpoint| checkpoint.step_number).collect()
}

#[tokio::test]
async fn pause_loses_no_step_and_a_damaged_checkpoint_falls_back() {
    let workspace = Workspace::long();
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let id = service.submit(&workspace).await;
    let pause = async || {
        service.progress(&id, STEPS).await;
        workspace.luthier(&format!("jobs pause {id}")).succeeds().await;
        let step = service.until(&id, Status::Paused).await.metrics.unwrap().step;
        assert_eq!(checkpoint_steps(&service, &id).await[0], step);
        step
    };
    let resume = async || workspace.luthier(&format!("jobs resume {id}")).succeeds().await;

    let first = pause().await;
    resume().await;
    let second = pause().await;
    damage(&stored(&workspace, &format!("**/step-{second}/optimizer.safetensors"))[0]);
    let before = checkpoint_steps(&service, &id).await[1];
    resume().await;

    service.result(&id).await.assert_same(unbroken_long_job().await);
    let told =
        [format!("after step {first} "), format!("step {second} cannot be used"), format!("after step {before} ")];
    assert_mentions(&service.messages(&id).await, &told.each_ref().map(String::as_str));
    // The newest three and the ends of the two whole epochs, and in storage nothing else.
    let kept = [LONG_JOB_STEPS, LONG_JOB_STEPS - 50, LONG_JOB_STEPS - 100, 1500, 750];
    assert_eq!(checkpoint_steps(&service, &id).await, kept);
    assert_eq!(stored(&workspace, "**/state.json").len(), kept.len());
}

#[tokio::test]
async fn a_stopped_worker_hands_its_job_back_and_a_killed_one_takes_its_trainer_along() {
    let workspace = Workspace::long();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = || workspace.luthier("worker --lease-seconds 3").start();
    let id = service.submit(&workspace).await;

    let stopped = worker();
    service.progress(&id, STEPS).await;
    stopped.signal(Signal::SIGTERM);
    assert!(stopped.wait().await.success());
    let handed_back = service.client.job(&id).await.unwrap();
    assert_eq!(handed_back.status, Status::Queued);
    assert_eq!(checkpoint_steps(&service, &id).await[0], handed_back.metrics.unwrap().step);

    let killed = worker();
    service.progress(&id, STEPS).await;
    let trainer = killed.only_child();
    killed.signal(Signal::SIGKILL);
    eventually("the trainer dies with its worker", async || has_ended(trainer).then_some(())).await;
    service.until(&id, Status::Queued).await;

    let _successor = worker();
    service.result(&id).await.assert_same(unbroken_long_job().await);
}

#[tokio::test]
async fn a_trainer_that_crashes_or_hangs_is_replaced() {
    let workspace = Workspace::long();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = workspace.luthier("worker --stall-seconds 4").start();
    let id = service.submit(&workspace).await;
    for (signal, told) in [(Signal::SIGKILL, "was killed"), (Signal::SIGSTOP, "no progress")] {
        service.progress(&id, STEPS).await;
        kill(worker.only_child(), signal).unwrap();
        eventually(told, async || service.messages(&id).await.contains(told).then_some(())).await;
    }
    service.result(&id).await.assert_same(unbroken_long_job().await);
}

#[tokio::test]
async fn a_job_that_keeps_crashing_fails_with_the_reason_and_can_be_resumed_as_a_cancelled_one_can() {
    let workspace = Workspace::new();
    // The end of the first epoch is far away, and so is the first checkpoint.
    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    workspace.write("train.jsonl", rows(0..20_000));
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = workspace.luthier("worker").start();
    let id = service.submit(&workspace).await;
    let started = async |times: usize| {
        let check = async || (service.messages(&id).await.matches("Training 1000000").count() == times).then_some(());
        eventually("the trainer starts", check).await;
    };
    for attempt in 1..=3 {
        started(attempt).await;
        kill(worker.only_child(), Signal::SIGKILL).unwrap();
    }
    let error = service.until(&id, Status::Failed).await.error.unwrap();
    assert_eq!(error.code, "repeated_crashes");
    assert_mentions(&error.message, &["was killed", "out of memory"]);

    for attempt in [4, 5] {
        service.client.resume(&id).await.unwrap();
        started(attempt).await;
        assert_eq!(service.client.cancel(&id).await.unwrap().status, Status::Cancelled);
    }
}

#[tokio::test]
async fn a_job_outlives_a_killed_service_and_an_outage_of_storage() {
    let workspace = Workspace::long();
    let serve = async || Service::start(&workspace, &mut workspace.luthier("serve --lease-seconds 3")).await;
    let killed = serve().await;
    let id = killed.submit(&workspace).await;
    eventually("there is a checkpoint", async || checkpoint_steps(&killed, &id).await.pop()).await;
    killed.process.signal(Signal::SIGKILL);
    killed.process.wait().await;

    // A file in the place of the next attempt's folder. The first two were the preflight and the killed run.
    let tokenizer = &stored(&workspace, "**/attempt-2/tokenizer/tokenizer.json")[0];
    let obstacle = tokenizer.ancestors().nth(2).unwrap().with_file_name("attempt-3");
    fs::write(&obstacle, "").unwrap();
    let service = serve().await;
    eventually("the outage is told", async || service.messages(&id).await.contains("cannot be stored").then_some(()))
        .await;
    service.progress(&id, STEPS).await;
    fs::remove_file(obstacle).unwrap();

    service.result(&id).await.assert_same(unbroken_long_job().await);
}

#[tokio::test]
async fn a_job_waits_out_an_outage_of_the_hub() {
    let mut workspace = Workspace::new();
    let hub = StandIn::serve(&mut workspace).await;
    *hub.fault.lock().unwrap() = Some(Fault::Down);
    workspace.spec(json!({"model": "test/tiny"}));
    let service = Service::start(&workspace, &mut workspace.luthier("serve")).await;
    let id = service.submit(&workspace).await;
    eventually("the wait is told", async || service.messages(&id).await.contains("the Hub failed").then_some(())).await;
    *hub.fault.lock().unwrap() = None;
    assert_eq!(service.result(&id).await.losses.len(), 6);
}

#[tokio::test]
async fn cancel_ends_the_trainer_and_a_preflight_does_not_wait_for_it() {
    let workspace = Workspace::new();
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let worker = workspace.luthier("worker").start();
    workspace.spec(json!({"hyperparameters": {"max_steps": 1_000_000}}));
    let endless = service.submit(&workspace).await;
    service.progress(&endless, 1).await;
    let trainer = worker.only_child();

    workspace.spec(json!({}));
    let next = service.submit(&workspace).await;
    service.until(&next, Status::Queued).await;
    assert_mentions(&workspace.luthier(&format!("jobs cancel {endless}")).succeeds().await.stdout, &["cancelled"]);
    eventually("the trainer ends", async || has_ended(trainer).then_some(())).await;
    assert_eq!(service.result(&next).await.losses.len(), 6);
}

#[tokio::test]
async fn a_worker_whose_gpu_fails_its_test_takes_no_job() {
    let workspace = Workspace::new();
    let error = workspace.luthier("serve --device cuda:99").fails().await;
    assert_mentions(&error, &["cuda:99 failed its self-test", "--device cpu"]);
}

#[tokio::test]
async fn a_worker_does_not_join_a_pool_with_a_storage_of_its_own() {
    let error = Workspace::new().luthier("worker --database-url postgres:///pool?host=/absent").fails().await;
    assert_mentions(&error, &["LUTHIER_STORAGE_URL", "servers use"]);
}

#[tokio::test]
async fn no_process_starts_with_another_storage_until_the_files_are_moved_there() {
    let workspace = Workspace::new();
    let other = format!("--storage-url file://{}", workspace.path("other").display());
    let service = Service::start(&workspace, &mut workspace.luthier("serve --no-worker")).await;
    let id = service.submit(&workspace).await;
    let causes = ["other is not this database's", "data/storage", "LUTHIER_STORAGE_URL", "copy every object"];
    assert_mentions(&workspace.luthier(&format!("worker {other}")).fails().await, &causes);
    service.process.signal(Signal::SIGTERM);
    service.process.wait().await;
    assert_mentions(&workspace.luthier(&format!("serve {other}")).fails().await, &causes);

    fs::rename(workspace.path("data/storage"), workspace.path("other")).unwrap();
    let moved = Service::start(&workspace, &mut workspace.luthier(&format!("serve {other}"))).await;
    assert_eq!(moved.result(&id).await.losses.len(), 6);
}
