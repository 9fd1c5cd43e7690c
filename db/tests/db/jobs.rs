use std::time::Duration;

use luthier_db::{Action, Ending, Error, NewJob, Repeat, Task};
use luthier_spec::{Finding, JobSpec, Status};

use crate::{Fixture, LONG, accept};

#[tokio::test]
async fn repeats_that_race_make_one_job() {
    let f = Fixture::start().await;
    for (suffix, repeat) in [("a", Repeat::Key("key")), ("b", Repeat::Retry)] {
        let spec = JobSpec { suffix: Some(suffix.into()), ..JobSpec::new("m", "f") };
        let request = NewJob { caller: &f.caller, spec: &spec, repeat };
        let create = || f.db.create_job(&request, &[]);
        let (a, b, c) = tokio::try_join!(create(), create(), create()).unwrap();
        assert!(a == b && b == c);
    }
    assert_eq!(f.db.job_counts().await.unwrap(), [(Status::ValidatingFiles, 2)]);
}

#[tokio::test]
async fn a_job_paused_or_failed_in_preflight_goes_back_to_preflight() {
    let f = Fixture::start().await;
    let id = f.create().await;
    let lease = f.claim(Task::Preflight, LONG).await;
    assert_eq!(f.control(&id, Action::Pause).await.status, Status::Paused);
    assert!(matches!(accept(&lease).await, Err(Error::LeaseLost)));
    assert_eq!(f.control(&id, Action::Resume).await.status, Status::ValidatingFiles);

    // Postgres's text cannot hold the NUL of a bad row, and the finding must arrive all the same.
    let finding = Finding::error("invalid_row", "Bad \0 row", "Fix it.").file("train.jsonl").line(7);
    f.claim(Task::Preflight, LONG).await.end(&Ending::Failed(finding.clone().into())).await.unwrap();
    let error = f.job(&id).await.error.unwrap();
    assert_eq!((&*error.message, error.findings), (r"train.jsonl:7: Bad \u{0} row. Fix it.", vec![finding]));
    assert!(matches!(f.db.control_job(&f.caller.project, &id, Action::Pause).await, Err(Error::Refused(_))));
    assert_eq!(f.control(&id, Action::Resume).await.status, Status::ValidatingFiles);
}

#[tokio::test]
async fn a_change_wakes_its_watchers_before_their_next_poll() {
    let f = Fixture::start().await;
    // The listener connects in the background and the machine may be busy, so one prompt wake-up of several is enough.
    for _ in 0..20 {
        let mut watch = f.db.watch_work();
        f.create().await;
        if tokio::time::timeout(Duration::from_millis(500), watch.changed()).await.is_ok() {
            return;
        }
    }
    panic!("no hint arrived");
}
