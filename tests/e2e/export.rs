//! `luthier export` on a folder.

use std::fs;

use serde_json::json;

use crate::import::run_script;
use crate::support::process::Run;
use crate::support::workspace::Workspace;
use crate::support::{assert_mentions, repository, tools};

#[tokio::test]
async fn exports_give_the_adapters_logits_in_transformers_and_in_llama_cpp() {
    let (Some(script), Some(_)) = (tools::python("export_models.py"), tools::program("llama-debug")) else { return };
    run_script(&script).await;
}

#[tokio::test]
async fn every_export_of_a_checkpoint_carries_the_template_that_was_trained() {
    let workspace = Workspace::new();
    let template = "{% for m in messages %}{{ '{{' }}{{ m.role }}\"\"\" {{ m.content }}<|im_end|>{% endfor %}\
                    {% if add_generation_prompt %}{{ '{{' }}assistant\"\"\" {% endif %}";
    workspace.spec(json!({"data": {"chat_template": template}}));
    workspace.train("out").await;

    for format in ["adapter", "merged"] {
        workspace.luthier(&format!("export out --step 3 --format {format} --output {format}")).succeeds().await;
        assert_eq!(workspace.read(&format!("{format}/chat_template.jinja")), template.as_bytes());
    }
    workspace.luthier("export out --step 3 --format gguf_f16 --output gguf").succeeds().await;
    assert!(workspace.read("gguf/model.gguf").windows(template.len()).any(|bytes| bytes == template.as_bytes()));
    let expected = r#"FROM ./model.gguf
TEMPLATE """{{- if .System }}{{ "{{system\"\"\" " }}{{ .System }}{{ "<|im_end|>{{user\"\"\" " }}
{{- else }}{{ "{{user\"\"\" " }}{{ end }}
{{- range .Messages }}
{{- if eq .Role "assistant" }}{{ "<|im_end|>{{assistant\"\"\" " }}{{ .Content }}{{ "<|im_end|>{{user\"\"\" " }}
{{- else if ne .Role "system" }}{{ .Content }}{{ end }}
{{- end }}{{ "<|im_end|>{{assistant\"\"\" " }}"""
PARAMETER stop "<|im_end|>"
"#;
    assert_eq!(String::from_utf8(workspace.read("gguf/Modelfile")).unwrap(), expected);
    assert_eq!(fs::read_dir(workspace.path("gguf")).unwrap().count(), 2);
    assert_mentions(&workspace.luthier("export out --step 4 --output other").fails().await, &["--step", "[3, 6]"]);
}

#[tokio::test]
async fn a_refused_export_changes_nothing() {
    let workspace = Workspace::new();
    let export = async |model: &str, arguments: &str| {
        let adapter = repository("engine/tests/fixtures").join(model).join("start");
        let mut command = workspace.luthier(&format!("export {arguments}"));
        command.arg("--model").arg(adapter.parent().unwrap()).arg(&adapter).fails().await
    };
    assert_mentions(&export("gpt2", "--format gguf_q8_0 --output new").await, &["GGUF", "`gpt2`", "merged"]);
    workspace.write("used/config.json", "mine");
    assert_mentions(&export("llama", "--output used").await, &["used is not empty"]);
    assert_eq!(workspace.read("used/config.json"), b"mine");

    workspace.copy_model();
    workspace.spec(json!({"model": "model"}));
    workspace.train("out").await;
    fs::write(workspace.path("model/model.safetensors"), &workspace.read("model/model.safetensors")[..9000]).unwrap();
    assert_mentions(&workspace.luthier("export out --output new").fails().await, &["model.safetensors", "cut short"]);
    assert!(!workspace.path("new").exists());
}
