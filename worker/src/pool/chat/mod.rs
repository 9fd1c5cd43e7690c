//! The task that answers chats. A job's base is loaded once, and serves every checkpoint of that job.

mod host;
mod models;

use futures::{StreamExt, stream};
use luthier_db::Ending;
use luthier_db::tasks::{CallKind, CallLease, End, HEAD_START, Question};
use tokio::sync::watch;

use super::attempt::Halt;
use super::{Worker, calls};
use crate::child::Ask;
use models::{Models, Unloaded, Use};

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
    let serve =
        async |call: CallLease| calls::serve(worker, &call, async |text| answer(&models, &call, text).await).await;
    calls.for_each_concurrent(ANSWERS_AT_ONCE, serve).await;
}

async fn answer(models: &Models<'_>, call: &CallLease, text: &watch::Sender<String>) -> Result<End, Halt> {
    let Question::Chat { job_id, checkpoint_id, request } = &call.question else {
        return Err(Halt::End(Ending::Stopped));
    };
    let model: Use = models.take(job_id)?;
    let adapter = match checkpoint_id {
        Some(id) => Some(models.adapter(&model, &call.project, id).await?),
        None => None,
    };
    let host = match models.host(&model, &call.project).await {
        Ok(host) => host,
        Err(Unloaded::NoRoom(cause)) => return Ok(End::Declined(cause)),
        Err(Unloaded::Halted(halt)) => return Err(halt),
    };
    let (finish_reason, usage) = host.ask(Ask { adapter, request: (**request).clone() }, text).await?;
    Ok(End::Answered(finish_reason, usage))
}
