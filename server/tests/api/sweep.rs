use luthier_db::{Ending, Lease, Task};
use luthier_server::Config;
use luthier_spec::JobSpec;
use luthier_storage::{CheckpointFiles, keys};
use reqwest::Method;
use serde_json::json;

use crate::{JOBS, LEASE, Service, accept, refusal, step};

impl Service {
    /// Stores a file in the lease's own folder.
    async fn store_for(&self, lease: &Lease, name: &str) -> luthier_storage::StoredFile {
        self.store(&format!("{}/{name}", keys::attempt(&lease.project, &lease.job_id, lease.attempt))).await
    }

    fn stored_names(&self) -> Vec<String> {
        self.stored().iter().map(|key| key.rsplit('/').next().unwrap().to_owned()).collect()
    }

    /// Takes a new job to training, with a copy of the same data as every other.
    async fn train_on_content(&self, spec: &JobSpec) -> (Lease, String) {
        self.client.create_job(spec).await.unwrap();
        let lease = self.db.claim(Task::Preflight, "test", LEASE).await.unwrap().unwrap();
        let reserve = async |sha256: &str| Ok::<_, luthier_storage::Error>(lease.keep_content(sha256).await.unwrap());
        let copy = self.storage.put_content(&lease.project, &self.dir.path().join("upload"), reserve).await.unwrap();
        accept(&lease).await;
        (self.claim().await, copy.key)
    }
}

#[tokio::test]
async fn a_dead_attempts_leftovers_go_while_its_checkpoints_and_a_live_attempts_files_stay() {
    let service = Service::start(Config::default()).await;
    let dead = service.train().await;
    service.client.delete_file(&dead.spec.training_file).await.unwrap();
    let (adapter, state) = (service.store_for(&dead, "adapter").await, service.store_for(&dead, "state").await);
    let files = json!(CheckpointFiles { adapter: vec![adapter], training_state: vec![state] });
    dead.record_checkpoint(&step(1), false, false, &files).await.unwrap();
    service.store_for(&dead, "unrecorded").await;
    service.store(&format!("{}/exported", keys::export(&dead.project, &dead.job_id, "e"))).await;
    dead.end(&Ending::Stopped).await.unwrap();

    let live = service.claim().await;
    service.store_for(&live, "uploading").await;
    service.swept_after(0).await;
    assert_eq!(service.stored_names(), ["adapter", "state", "uploading", "exported"]);
    service.store_for(&dead, "late").await;
    service.swept_after(24).await;
    assert_eq!(service.stored_names(), ["adapter", "state", "uploading", "exported"]);
}

#[tokio::test]
async fn deleting_a_job_frees_all_that_no_other_job_needs() {
    let service = Service::start(Config::default()).await;
    let spec = service.spec().await;
    let (first, content) = service.train_on_content(&spec).await;
    let (second, shared) = service.train_on_content(&spec).await;
    assert_eq!(shared, content);
    let files =
        json!(CheckpointFiles { adapter: vec![service.store_for(&first, "adapter").await], training_state: vec![] });
    let checkpoint = first.record_checkpoint(&step(1), false, false, &files).await.unwrap().id;
    let delete = |job: &str| service.request(Method::DELETE, &format!("{JOBS}/{job}"));
    assert_eq!(refusal(delete(&first.job_id)).await, "400 job_active");
    service.client.cancel(&first.job_id).await.unwrap();

    let heir = service.client.create_job(&JobSpec { init_adapter: Some(checkpoint), ..spec.clone() }).await.unwrap();
    assert_eq!(refusal(delete(&first.job_id)).await, "400 job_in_use");
    service.client.cancel(&heir.id).await.unwrap();
    service.client.delete_job(&first.job_id).await.unwrap();
    assert_eq!(refusal(delete(&first.job_id)).await, "404 job_not_found");
    service.swept_after(0).await;
    assert_eq!(service.stored(), [content.clone(), keys::upload(&first.project, &spec.training_file)]);

    // A worker that has yet to notice writes on, and the same data comes back before the last sweep of the old copy.
    second.end(&Ending::Succeeded).await.unwrap();
    service.client.delete_job(&second.job_id).await.unwrap();
    service.store_for(&first, "late").await;
    let (_, fresh) = service.train_on_content(&spec).await;
    service.client.delete_file(&spec.training_file).await.unwrap();
    service.swept_after(24).await;
    assert!(fresh != content && service.stored() == [fresh]);
}
