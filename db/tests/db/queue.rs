use std::time::Duration;

use luthier_db::{Caller, Ending, NewJob, Paging, Repeat, Task};
use luthier_spec::device::DeviceClass::{self, Cpu, Sm75, Sm89};
use luthier_spec::preview::Preview;
use luthier_spec::{Finding, JobSpec};

use crate::{CPU, Fixture, LONG, accept_with, caller, device, train};

const ALL: Paging = Paging { after: None, limit: 100 };

impl Fixture {
    async fn queue_as(&self, caller: &Caller, priority: i32, gib: &[(DeviceClass, u64)], preview: &Preview) -> String {
        let spec = JobSpec { priority, ..JobSpec::new("m", "f") };
        let id = self.db.create_job(&NewJob { caller, spec: &spec, repeat: Repeat::No }, &[]).await.unwrap().id;
        accept_with(&self.claim(Task::Preflight, LONG).await, gib, preview).await.unwrap();
        id
    }

    async fn queue_each(&self, caller: &Caller, priorities: &[i32]) -> Vec<String> {
        let mut ids = Vec::new();
        for &priority in priorities {
            ids.push(self.queue_as(caller, priority, &[(Cpu, 1)], &Preview::default()).await);
        }
        ids
    }

    async fn waiting_for(&self, id: &str) -> String {
        self.job(id).await.waiting_for.unwrap()
    }
}

#[tokio::test]
async fn jobs_start_in_the_order_of_their_positions_by_share_then_priority_then_age() {
    let f = Fixture::start().await;
    let (second, third) = (caller(&f.db, "b").await, caller(&f.db, "c").await);
    let a = f.queue_each(&f.caller, &[0, 0, -1, 5, 0]).await;
    assert_eq!(f.claim(train(), LONG).await.job_id, a[3]);
    let (b, c) = (f.queue_each(&second, &[0, 1000, 0]).await, f.queue_each(&third, &[-5]).await);

    let mut listed = Vec::new();
    for caller in [&f.caller, &second, &third] {
        let jobs = f.db.jobs(&caller.project, &Default::default(), ALL).await.unwrap();
        listed.extend(jobs.into_iter().filter_map(|job| Some((job.queue_position?, job.id))));
    }
    listed.sort();
    assert!(listed.iter().map(|(position, _)| *position).eq(1..=8), "{listed:?}");
    assert_eq!(f.job(&a[2]).await.queue_position, Some(8));
    let mut started = Vec::new();
    for _ in 0..8 {
        started.push(f.claim(train(), LONG).await.job_id);
    }
    assert_eq!(started, [&b[1], &c[0], &a[0], &b[0], &a[1], &b[2], &a[4], &a[2]].map(String::clone));
    assert_eq!(started, listed.into_iter().map(|(_, id)| id).collect::<Vec<_>>());
}

#[tokio::test]
async fn projects_take_turns_on_one_device_and_share_many_that_claim_at_once() {
    let f = Fixture::start().await;
    let other = caller(&f.db, "b").await;
    f.queue_each(&f.caller, &[0; 10]).await;
    f.queue_each(&other, &[0; 10]).await;
    for expected in [&f.caller, &other, &f.caller, &other] {
        let lease = f.claim(train(), LONG).await;
        assert_eq!(lease.project, expected.project);
        lease.end(&Ending::Succeeded).await.unwrap();
    }
    let mut claims = tokio::task::JoinSet::new();
    for db in vec![f.db.clone(); 8] {
        claims.spawn(async move { db.claim(train(), "worker", LONG).await.unwrap().unwrap().project });
    }
    assert_eq!(claims.join_all().await.iter().filter(|project| **project == other.project).count(), 4);
}

#[tokio::test]
async fn a_job_goes_only_to_a_device_that_it_fits_and_says_what_it_waits_for() {
    let f = Fixture::start().await;
    let (small, large) = (device("cuda:0", Sm75, 16), device("cuda:1", Sm89, 80));
    let misfit = Finding::warning("no_device_fits", "Too large", "Set quantization to nf4.");
    let preview = Preview { findings: vec![misfit], ..Preview::default() };
    let big = f.queue_as(&f.caller, 0, &[(Cpu, 60), (Sm75, 30), (Sm89, 30)], &preview).await;
    let fp8 = f.queue_as(&f.caller, 0, &[(Sm89, 1)], &Preview::default()).await;
    let tiny = f.queue_as(&f.caller, 0, &[(Cpu, 1), (Sm75, 1)], &Preview::default()).await;
    assert!(f.waiting_for(&tiny).await.contains("the pool has none"));
    assert_eq!(f.job(&big).await.preflight.as_deref(), Some(&preview));

    f.db.register_worker("cpu", std::slice::from_ref(&CPU), LONG).await.unwrap();
    f.db.register_worker("gpu", std::slice::from_ref(&small), LONG).await.unwrap();
    let words = f.waiting_for(&big).await;
    assert!(words.ends_with("needs 30.0 GiB, and the pool's nearest, a sm75, has 16.0 GiB. Set quantization to nf4."));
    assert!(f.waiting_for(&fp8).await.contains("class sm89"));
    assert!(f.waiting_for(&tiny).await.contains("a free GPU"));
    assert!(f.db.claim(train(), "cpu", LONG).await.unwrap().is_none());

    // The GPU's worker goes silent, so the CPU need not leave the job to it.
    f.db.register_worker("gpu", std::slice::from_ref(&small), Duration::ZERO).await.unwrap();
    assert_eq!(f.db.claim(train(), "cpu", LONG).await.unwrap().unwrap().job_id, tiny);
    assert!(f.db.claim(Task::Train(&small), "gpu", LONG).await.unwrap().is_none());
    assert_eq!(f.claim(Task::Train(&large), LONG).await.job_id, big);
    let job = f.job(&tiny).await;
    assert_eq!((job.worker.as_deref(), job.waiting_for, job.queue_position), (Some("cpu/cpu"), None, None));

    for (project, shown) in [(&*f.caller.project, Some(tiny)), ("another", None)] {
        let [worker] = &f.db.workers(project, ALL).await.unwrap()[..] else { panic!("not one worker") };
        assert_eq!((&*worker.name, worker.devices[0].busy, &worker.devices[0].job_id), ("cpu", true, &shown));
    }
    f.db.retire_worker("cpu").await.unwrap();
    assert_eq!(f.db.pool_devices().await.unwrap(), []);
}
