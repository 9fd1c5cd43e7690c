//! Weights, adapters and checkpoints that other programs wrote.

use std::fs;

use safetensors::SafeTensors;
use serde_json::json;
use tokio::process::Command;

use crate::support::process::Run;
use crate::support::workspace::{BINARY, WEIGHTS, Workspace};
use crate::support::{assert_mentions, tiny_model, tools};

#[tokio::test]
async fn pytorch_weights_are_read_and_a_trainer_run_is_continued() {
    let Some(script) = tools::python("import_checkpoints.py") else { return };
    run_script(&script).await;
}

/// Runs one of the scripts that drive `luthier` themselves, and passes on what it measured.
pub async fn run_script(script: &Command) {
    let (workspace, script) = (Workspace::new(), script.as_std());
    let mut command = workspace.command(script.get_program());
    command.args(script.get_args()).arg(BINARY).env("HF_HUB_OFFLINE", "1").env("PYTHONDONTWRITEBYTECODE", "1");
    print!("{}", command.succeeds().await.stdout);
}

#[tokio::test]
async fn an_adapter_with_unused_or_missing_tensors_is_refused() {
    let workspace = Workspace::new();
    workspace.spec(json!({"init_adapter": "start"}));
    let start = tiny_model().join("start");
    workspace.write("start/adapter_config.json", fs::read(start.join("adapter_config.json")).unwrap());
    let weights = fs::read(start.join(WEIGHTS)).unwrap();
    let last = "layers.2.mlp.down_proj.lora_B";

    type Renaming<'a> = &'a dyn Fn(String) -> Option<String>;
    let renamings: [(Renaming, &[&str]); 3] = [
        (&|name| Some(name.replace("base_model.model.", "")), &["has no place"]),
        (&|name| Some(name.replace(last, "layers.3.mlp.down_proj.lora_B")), &["layers.3.mlp", "has no place"]),
        (&|name| Some(name).filter(|name| !name.contains(last)), &[last, "is missing"]),
    ];
    for (rename, cause) in renamings {
        let tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
        let renamed = tensors.into_iter().filter_map(|(name, tensor)| Some((rename(name)?, tensor)));
        workspace.write(&format!("start/{WEIGHTS}"), safetensors::serialize(renamed, None).unwrap());
        assert_mentions(&workspace.luthier("train job.json --output out").fails().await, cause);
        let mut export = workspace.luthier("export start --output merged --model");
        assert_mentions(&export.arg(tiny_model()).fails().await, cause);
    }
}
