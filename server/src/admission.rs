//! What a job that comes over the API may name: its project's own files and checkpoints, and what lies under the
//! project's roots. The worker checks again where the files are.

use std::collections::BTreeSet;
use std::time::Duration;

use luthier_db::{Caller, Grants};
use luthier_spec::{Finding, JobSpec};
use luthier_storage::{Access, Error, Source};

use crate::App;
use crate::error::{ApiResult, no_such};

/// A slower Hub does not hold up the reply: preflight asks it again anyway.
const HUB_PATIENCE: Duration = Duration::from_secs(3);

/// Checks everything that the spec names, and gives the ids of the files and checkpoints among it.
pub(crate) async fn admit(app: &App, caller: &Caller, spec: &JobSpec) -> ApiResult<Vec<String>> {
    let mut grants = app.db.grants(&caller.project).await?;
    let (for_sources, mut ids) = (access(app, grants.clone()), Vec::new());
    for (param, source) in spec.sources() {
        ids.extend(admit_source(app, caller, &for_sources, param, source).await?);
    }
    if caller.admin {
        grants.allow_model_folder(&spec.model);
    }
    admit_model(app, &access(app, grants), &spec.model).await?;
    Ok(ids)
}

fn access(app: &App, Grants { roots, hub_token, operator }: Grants) -> Access {
    let reserved = [&app.config.reserved[..], &[app.storage.location().to_owned()]].concat();
    Access::project(roots, hub_token, &reserved).or_process_token(operator)
}

async fn admit_source(
    app: &App,
    caller: &Caller,
    access: &Access,
    param: &str,
    source: &str,
) -> ApiResult<Vec<String>> {
    match Source::parse(source) {
        Source::Uploads(ids) => {
            for id in BTreeSet::from_iter(&ids) {
                if app.db.upload(&caller.project, id).await?.is_none_or(|upload| upload.deleted) {
                    return Err(no_such("file", id).param(param).into());
                }
            }
            Ok(ids)
        }
        Source::Checkpoint(id) if param.ends_with("_file") => {
            let message = format!("`{param}` is the checkpoint {id}, which holds no data");
            let remedy = "Give a file's id. A checkpoint belongs in `init_adapter` or `resume_from`.";
            Err(Finding::error("invalid_value", message, remedy).param(param).into())
        }
        Source::Checkpoint(id) => match app.db.checkpoint(&caller.project, &id).await? {
            Some(_) => Ok(vec![id]),
            None => Err(no_such("checkpoint", &id).param(param).into()),
        },
        Source::Url(_) | Source::Local(_) => {
            access.admit(source).map_err(|refusal| refusal.param(param))?;
            Ok(Vec::new())
        }
    }
}

async fn admit_model(app: &App, access: &Access, model: &str) -> Result<(), Finding> {
    if !app.config.ask_hub && !model.starts_with('/') {
        return Ok(());
    }
    match tokio::time::timeout(HUB_PATIENCE, access.admit_model(model)).await {
        // Any other failure may be this server's own, such as having no route to the Hub.
        Ok(Err(Error::Refused(finding)))
            if matches!(&*finding.code, "model_not_found" | "model_gated" | "source_not_allowed") =>
        {
            Err(finding.param("model"))
        }
        _ => Ok(()),
    }
}
