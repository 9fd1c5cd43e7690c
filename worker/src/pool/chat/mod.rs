//! The task that answers chats. A job's base is loaded once, and serves every checkpoint of that job.

mod host;
mod models;

use std::pin::pin;

use futures::future::FusedFuture;
use futures::{FutureExt, StreamExt, stream};
use luthier_db::tasks::{CallKind, CallLease, End, HEAD_START, Question};
use tokio::sync::watch;

use super::{Worker, calls};
use crate::child::Ask;
use models::{Models, Unloaded};

const ANSWERS_AT_ONCE: usize = 4;

pub(super) async fn answer_chats(worker: &Worker) {
    let models = Models::new(worker);
    let claim_now = async || {
        let capacity = models.capacity();
        worker.db.claim_call(CallKind::Chat, &capacity, &worker.name, worker.config.lease).await
    };
    let claim = async || match claim_now().await? {
        Some(call) => Ok(Some(call)),
        None => {
            tokio::time::sleep(HEAD_START).await;
            claim_now().await
        }
    };
    let calls = stream::unfold((), async |()| {
        let call = worker.wait_for(worker.db.watch_tasks(), claim).await?;
        Some((call, ()))
    });
    calls.for_each_concurrent(ANSWERS_AT_ONCE, |call| answer(worker, &models, call)).await;
}

async fn answer(worker: &Worker, models: &Models<'_>, call: CallLease) {
    let Question::Chat { job_id, checkpoint_id, request } = &call.question else { return };
    let mut loading = pin!(models.loaded(&call.project, job_id).fuse());
    let answer = async |text: &watch::Sender<String>| {
        let model = match loading.as_mut().await {
            Ok(model) => model,
            Err(Unloaded::NoRoom(cause)) => return Ok(End::Declined(cause)),
            Err(Unloaded::Halted(halt)) => return Err(halt),
        };
        let adapter = match checkpoint_id {
            Some(id) => Some(models.adapter(&model, &call.project, id).await?),
            None => None,
        };
        let (finish_reason, usage) = model.host().ask(Ask { adapter, request: (**request).clone() }, text).await?;
        Ok(End::Answered(finish_reason, usage))
    };
    calls::serve(worker, &call, answer).await;
    // Otherwise a model that takes longer to fetch than a client or its proxy waits would never load.
    if !loading.is_terminated() {
        worker.shutdown.run_until_cancelled(loading).await;
    }
}
