use std::collections::BTreeSet;
use std::time::Duration;

use luthier_db::{Action, Directive, Ending, Error, NewJob, PrivatePostgres, Repeat, Task};
use luthier_spec::export::ExportFormat;
use luthier_spec::{Finding, Metrics, Precision, Status};
use serde_json::json;

use crate::{Fixture, LONG, accept, step, train};

#[tokio::test]
async fn racing_workers_each_get_a_job_of_their_own_and_preflight_does_not_wait() {
    let f = Fixture::start().await;
    let mut queued = BTreeSet::new();
    for _ in 0..5 {
        queued.insert(f.queue().await);
    }
    let new = f.create().await;

    let mut claims = tokio::task::JoinSet::new();
    for db in vec![f.db.clone(); 12] {
        claims.spawn(async move { db.claim(train(), "worker", LONG).await.unwrap() });
    }
    let leases: Vec<_> = claims.join_all().await.into_iter().flatten().collect();
    assert_eq!(leases.len(), 5);
    assert_eq!(leases.iter().map(|lease| lease.job_id.clone()).collect::<BTreeSet<_>>(), queued);
    assert_eq!(leases[0].inputs.as_ref().unwrap().to_string(), r#"{"z":1,"a":2}"#);
    assert_eq!(f.claim(Task::Preflight, LONG).await.job_id, new);
}

#[tokio::test]
async fn a_worker_that_outlives_its_lease_publishes_nothing_and_each_step_stays_once() {
    let f = Fixture::start().await;
    let id = f.queue().await;
    let stale = f.claim(train(), Duration::ZERO).await;
    stale.started(0, &stale.spec, "Training", json!({})).await.unwrap();
    stale.metrics(&[1, 2, 3, 4].map(step)).await.unwrap();
    let kept = stale.record_checkpoint(&step(2), false, false, &json!("first")).await.unwrap();
    assert!(f.job(&id).await.estimated_finish.is_some());

    let lease = f.claim(train(), LONG).await;
    assert_eq!(lease.attempt, stale.attempt + 1);
    let before = f.events(&id).await;
    for refused in [
        stale.heartbeat().await.map(drop),
        accept(&stale).await,
        stale.keep_content("hash").await.map(drop),
        stale.started(0, &stale.spec, "", json!({})).await,
        stale.metrics(&[step(5)]).await,
        stale.message("", json!({})).await,
        stale.finding(&Finding::warning("", "", "")).await,
        stale.record_checkpoint(&step(4), false, false, &json!({})).await.map(drop),
        stale.remove_checkpoint(&kept.id).await,
        stale.prune_checkpoint(&kept.id).await.map(drop),
        stale.end(&Ending::Succeeded).await,
    ] {
        assert!(matches!(refused, Err(Error::LeaseLost)), "{refused:?}");
    }
    assert_eq!(f.events(&id).await, before);

    let mut resolved = lease.spec.clone();
    resolved.precision = Precision::Bf16;
    lease.started(2, &resolved, "Resuming", json!({})).await.unwrap();
    assert_eq!(f.job(&id).await.metrics, Some(step(2)));
    // The second call repeats a step, as after a lost reply.
    lease.metrics(&[3, 4].map(step)).await.unwrap();
    lease.metrics(&[step(4), step(5), Metrics { grad_norm: f64::INFINITY, ..step(6) }]).await.unwrap();
    assert_eq!(lease.record_checkpoint(&step(2), true, true, &json!("second")).await.unwrap().files, "first");
    lease.end(&Ending::Succeeded).await.unwrap();

    let steps: Vec<_> = f.events(&id).await.iter().filter_map(|event| Some(event.metrics()?.step)).collect();
    assert_eq!(steps, [1, 2, 3, 4, 5, 6]);
    let job = f.job(&id).await;
    assert_eq!((job.status, job.trained_tokens, job.spec), (Status::Succeeded, Some(60), resolved));
    assert!(job.fine_tuned_model.unwrap().starts_with("ft:model:luthier::"));
    assert!(job.finished_at.is_some() && job.estimated_finish.is_none());
}

#[tokio::test]
async fn heartbeats_keep_a_lease_and_carry_pause_and_cancel() {
    let f = Fixture::start().await;
    let id = f.queue().await;
    let lease = f.claim(train(), Duration::from_secs(2)).await;
    tokio::time::sleep(Duration::from_millis(2100)).await;
    assert_eq!(lease.heartbeat().await.unwrap(), Directive::Continue);
    assert!(f.db.claim(train(), "rival", LONG).await.unwrap().is_none());

    let job = f.control(&id, Action::Pause).await;
    assert_eq!((job.status, job.pause_requested), (Status::Running, true));
    assert_eq!(lease.heartbeat().await.unwrap(), Directive::Pause);
    f.control(&id, Action::Resume).await;
    assert_eq!(lease.heartbeat().await.unwrap(), Directive::Continue);
    f.control(&id, Action::Pause).await;
    lease.end(&Ending::Stopped).await.unwrap();
    assert_eq!(f.job(&id).await.status, Status::Paused);
    assert!(f.db.claim(train(), "rival", LONG).await.unwrap().is_none());

    assert_eq!(f.control(&id, Action::Resume).await.status, Status::Queued);
    let lease = f.claim(train(), LONG).await;
    assert_eq!(f.control(&id, Action::Cancel).await.status, Status::Cancelled);
    assert_eq!(lease.heartbeat().await.unwrap(), Directive::Cancel);
    assert!(matches!(lease.end(&Ending::Succeeded).await, Err(Error::LeaseLost)));

    // The old lease does not come back to life with the job, and a pause outlasts a worker that dies.
    assert_eq!(f.control(&id, Action::Resume).await.finished_at, None);
    assert!(matches!(lease.heartbeat().await, Err(Error::LeaseLost)));
    f.claim(train(), Duration::ZERO).await;
    f.control(&id, Action::Pause).await;
    f.db.release_lapsed_leases().await.unwrap();
    assert_eq!(f.job(&id).await.status, Status::Paused);
}

#[tokio::test]
async fn a_lease_that_ran_out_while_postgres_was_down_can_still_be_renewed() {
    let f = Fixture::start().await;
    f.queue().await;
    let lease = f.claim(train(), Duration::ZERO).await;
    let (postgres, dir) = f._postgres;
    drop(postgres);
    let _postgres = PrivatePostgres::start(dir.path()).await.unwrap();
    assert!(f.db.claim(train(), "rival", LONG).await.unwrap().is_none());
    assert_eq!(lease.heartbeat().await.unwrap(), Directive::Continue);
}

#[tokio::test]
async fn pruning_spares_a_checkpoint_until_a_new_job_or_an_export_has_read_it() {
    let f = Fixture::start().await;
    f.queue().await;
    let lease = f.claim(train(), LONG).await;
    let record = async |n| lease.record_checkpoint(&step(n), false, false, &json!({})).await.unwrap();
    let checkpoints = [record(1).await, record(2).await, record(3).await];
    let request = NewJob { caller: &f.caller, spec: &lease.spec, repeat: Repeat::No };
    f.db.create_job(&request, &[checkpoints[0].id.clone()]).await.unwrap();
    f.db.request_export(&checkpoints[1], ExportFormat::Merged).await.unwrap();
    let left_by_pruning = async || {
        for checkpoint in &checkpoints {
            let pruned = lease.prune_checkpoint(&checkpoint.id).await.unwrap();
            assert_eq!(pruned, f.db.checkpoint(&lease.project, &checkpoint.id).await.unwrap().is_none());
        }
        lease.checkpoints().await.unwrap().iter().map(|checkpoint| checkpoint.metrics.step).collect::<Vec<_>>()
    };
    assert_eq!(left_by_pruning().await, [1, 2]);
    accept(&f.claim(Task::Preflight, LONG).await).await.unwrap();
    assert_eq!(left_by_pruning().await, [2]);
    f.db.claim_export(LONG).await.unwrap().unwrap().succeed(&json!([])).await.unwrap();
    assert!(left_by_pruning().await.is_empty());
}

#[tokio::test]
async fn only_crashes_without_progress_fail_a_job() {
    let f = Fixture::start().await;
    let id = f.queue().await;
    let crash = Ending::Crashed("out of memory".into());
    for _ in 0..4 {
        f.claim(train(), Duration::ZERO).await;
    }
    f.claim(train(), LONG).await.end(&crash).await.unwrap();
    f.claim(train(), LONG).await.end(&crash).await.unwrap();
    let lease = f.claim(train(), LONG).await;
    lease.record_checkpoint(&step(1), false, false, &json!({})).await.unwrap();
    lease.end(&crash).await.unwrap();
    f.claim(train(), LONG).await.end(&crash).await.unwrap();
    f.claim(train(), LONG).await.end(&Ending::Postponed("the Hub is down".into())).await.unwrap();
    assert_eq!(f.job(&id).await.status, Status::Queued);
    assert!(f.db.claim(train(), "too early", LONG).await.unwrap().is_none());

    f.claim(train(), LONG).await.end(&crash).await.unwrap();
    let job = f.job(&id).await;
    assert_eq!(job.status, Status::Failed);
    assert!(job.error.is_some_and(|error| error.code == "repeated_crashes" && error.message.contains("out of memory")));
    assert_eq!(f.control(&id, Action::Resume).await.error, None);
}

#[tokio::test]
async fn a_job_that_silences_ten_workers_in_a_row_fails() {
    let f = Fixture::start().await;
    let id = f.queue().await;
    for lost in 1..=15 {
        let lease = f.claim(train(), Duration::ZERO).await;
        if lost == 6 {
            lease.record_checkpoint(&step(1), false, false, &json!({})).await.unwrap();
        }
    }
    f.db.release_lapsed_leases().await.unwrap();
    assert_eq!(f.job(&id).await.error.unwrap().code, "repeated_worker_loss");
    assert_eq!(f.control(&id, Action::Resume).await.status, Status::Queued);
}

#[tokio::test]
async fn the_sparkline_is_the_mean_loss_of_equal_stretches_also_after_a_resume() {
    let f = Fixture::start().await;
    let id = f.queue().await;
    let lease = f.claim(train(), LONG).await;
    let steps: Vec<_> = (1..=300).map(|n| Metrics { train_loss: n as f64, ..step(n) }).collect();
    let assert_stretches = async |last: usize, length: usize| {
        let means = steps[..last].chunks(length).map(|run| (run[0].train_loss + run[run.len() - 1].train_loss) / 2.0);
        assert_eq!(f.job(&id).await.loss_sparkline, means.map(|mean| mean as f32).collect::<Vec<_>>());
    };
    lease.metrics(&steps[..64]).await.unwrap();
    assert_stretches(64, 1).await;
    lease.metrics(&steps).await.unwrap();
    assert_stretches(300, 8).await;
    lease.started(101, &lease.spec, "Resuming", json!({})).await.unwrap();
    assert_stretches(101, 2).await;
    lease.metrics(&steps[..131]).await.unwrap();
    assert_stretches(131, 4).await;
    lease.metrics(&[Metrics { train_loss: f64::NAN, ..step(132) }]).await.unwrap();
    assert_stretches(131, 4).await;
}
