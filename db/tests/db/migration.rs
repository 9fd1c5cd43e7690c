use luthier_db::{Db, EventCursor, GarbageKind, JobFilter, Paging, PrivatePostgres, Task};
use luthier_spec::Status;
use sqlx::{Connection, Executor, PgConnection};

use crate::{LONG, accept, train};

#[tokio::test]
async fn a_database_of_the_first_migration_opens_whole_for_servers_that_start_at_once() {
    let dir = tempfile::tempdir().unwrap();
    let postgres = PrivatePostgres::start(dir.path()).await.unwrap();
    let mut old = PgConnection::connect(postgres.url()).await.unwrap();
    sqlx::migrate!("../migrations").run_to(1, &mut old).await.unwrap();
    old.execute(include_str!("../fixtures/migration-1.sql")).await.unwrap();

    let connect = || Db::connect(postgres.url());
    let (db, ..) = tokio::try_join!(connect(), connect(), connect(), connect()).unwrap();
    let project = db.authenticate("key-of-version-1").await.unwrap().unwrap().project;
    let all = Paging { after: None, limit: 100 };
    let jobs = db.jobs(&project, &JobFilter::default(), all).await.unwrap();
    let [new, queued, failed, done] = &jobs[..] else { panic!("{jobs:?}") };
    assert_eq!([new.status, queued.status], [Status::ValidatingFiles, Status::Queued]);
    assert_eq!(failed.error.as_ref().unwrap().code, "invalid_json");
    assert_eq!(db.uploads(&project, Default::default(), all).await.unwrap().len(), 2);

    let events = db.events_after(&done.id, EventCursor::default(), 100).await.unwrap().events;
    let losses: Vec<_> = events.iter().filter_map(|event| Some(event.metrics()?.train_loss as f32)).collect();
    assert_eq!((events.len(), losses.len(), &done.loss_sparkline), (10, 3, &losses));
    assert_eq!(db.result_checkpoint(&done.id, done.status).await.unwrap().unwrap().metrics.step, 3);
    for search in ["FIRST", "team=strings"] {
        let filter = JobFilter { search: Some(search.into()), ..JobFilter::default() };
        assert_eq!(db.jobs(&project, &filter, all).await.unwrap(), std::slice::from_ref(done));
    }

    // The queued job shares its data with the one that is deleted, and then holds it alone.
    assert!(db.delete_job(&project, &done.id).await.unwrap());
    let kinds = async || db.take_garbage(None, 100).await.unwrap().iter().map(|due| due.kind).collect::<Vec<_>>();
    assert_eq!(kinds().await, [GarbageKind::Job]);
    let lease = db.claim(train(), "worker", LONG).await.unwrap().unwrap();
    assert_eq!(
        (&lease.job_id, db.job_grants(&lease.job_id).await.unwrap().roots),
        (&queued.id, vec!["/models/tiny".to_owned()])
    );
    lease.end(&luthier_db::Ending::Succeeded).await.unwrap();
    assert!(db.delete_job(&project, &queued.id).await.unwrap());
    assert!(kinds().await.contains(&GarbageKind::Content));
    accept(&db.claim(Task::Preflight, "worker", LONG).await.unwrap().unwrap()).await.unwrap();
}
