use std::os::unix::fs::MetadataExt;

use luthier_db::Ending;
use luthier_server::{API_KEY_FILE, Config, install_admin_key};
use reqwest::Method;
use serde_json::{Value, json};

use crate::{JOBS, LEASE, Service, cpu, refusal, step, success};

/// A route that this test does not know fails it, so none can be added unwalked.
#[tokio::test]
async fn every_route_needs_a_key_and_shows_only_its_project() {
    let service = Service::start(Config::default()).await;
    let lease = service.train().await;
    let (job, file) = (&lease.job_id, &lease.spec.training_file);
    let files = json!({ "adapter": [], "training_state": [] });
    let checkpoint = lease.record_checkpoint(&step(1), false, false, &files).await.unwrap().id;
    lease.end(&Ending::Succeeded).await.unwrap();
    let running = service.train().await.job_id;
    service.db.register_worker("test", &[cpu()], LEASE).await.unwrap();
    let create = async |path: &str, body| success(service.post(path, body)).await["id"].as_str().unwrap().to_owned();
    let new_upload = json!({ "bytes": 0, "filename": "a", "purpose": "fine-tune" });
    let upload = create("/v1/uploads", new_upload.clone()).await;
    let export = create(&format!("{JOBS}/{job}/exports"), json!({ "format": "merged" })).await;
    let key = create("/v1/keys", json!({ "name": "second" })).await;
    let ended = service.client.job(job).await.unwrap();
    let (project, model) = (&ended.organization_id, ended.fine_tuned_model.as_ref().unwrap());
    let stranger = service.project("other").await;
    let ours = [job, &running, file, &checkpoint, &upload, &export, &key, project, model];
    assert_eq!(service.get("/v1/workers").await["data"][0]["devices"][0]["job_id"], running);

    let spec = json!({ "model": "a/b", "training_file": file });
    let api = success(service.anonymous(Method::GET, "/openapi.json")).await;
    for (route, operations) in api["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let parts: Vec<_> = route.trim_start_matches("/v1").trim_start_matches("/fine_tuning").split('/').collect();
            // Our id for the path, a body that would pass with our key, and what a stranger must get.
            let (id, body, expected) = match (method.as_str(), &parts[1..]) {
                ("get", ["healthz" | "readyz" | "metrics"]) => continue,
                ("get", ["downloads", _, name]) => {
                    let id = if *name == "export.zip" { &export } else { &checkpoint };
                    let request = service.anonymous(Method::GET, &route.replace("{id}", id));
                    assert_eq!(refusal(request.bearer_auth(&stranger)).await, "403 invalid_link");
                    continue;
                }
                (_, ["projects", ..]) => (project, json!({ "name": "mine" }), "403 admin_only"),
                ("get", ["jobs" | "files" | "keys" | "models" | "workers" | "me"]) => (job, Value::Null, "200"),
                ("post", ["jobs" | "preview"]) => (job, spec.clone(), "400 file_not_found"),
                ("post", ["files"]) => (job, Value::Null, "400 invalid_upload"),
                ("post", ["uploads"]) => (job, new_upload.clone(), "200"),
                ("post", ["keys"]) => (job, json!({ "name": "mine", "project": project }), "403 admin_only"),
                ("post", ["chat", "completions"]) => {
                    let chat = json!({ "model": model, "messages": [{ "role": "user", "content": "Hello" }] });
                    (job, chat, "404 model_not_found")
                }
                (_, ["jobs", _, "exports", _]) => (job, Value::Null, "404 export_not_found"),
                (_, ["jobs", _, ..]) => (job, json!({ "format": "merged" }), "404 job_not_found"),
                (_, ["files", _, ..]) => (file, Value::Null, "404 file_not_found"),
                (_, ["uploads", _, ..]) => (&upload, json!({ "part_ids": [] }), "404 upload_not_found"),
                (_, ["keys", _]) => (&key, Value::Null, "404 key_not_found"),
                (_, ["models", _]) => (model, Value::Null, "404 model_not_found"),
                _ => panic!("{method} {route} is not walked"),
            };
            let path = route.replace("{id}", id).replace("{export_id}", &export);
            let request = || service.anonymous(method.to_uppercase().parse().unwrap(), &path).json(&body);
            assert!(operation["security"].is_array(), "{route}");
            assert_eq!(refusal(request()).await, "401 missing_api_key", "{route}");
            assert_eq!(refusal(request().bearer_auth("wrong")).await, "401 invalid_api_key", "{route}");
            if expected == "200" {
                let shown = success(request().bearer_auth(&stranger)).await.to_string();
                assert!(!ours.iter().any(|id| shown.contains(*id)), "{route} shows {shown}");
            } else {
                assert_eq!(refusal(request().bearer_auth(&stranger)).await, expected, "{method} {route}");
            }
        }
    }

    let as_stranger = |method, path: &str| service.anonymous(method, path).bearer_auth(&stranger);
    for (path, expected) in [
        (format!("/v1/files/{}/content", ended.result_files[0]), "404 file_not_found"),
        (format!("/v1/keys?project={project}"), "403 admin_only"),
        ("/v1/keys?project=absent".into(), "403 admin_only"),
    ] {
        assert_eq!(refusal(as_stranger(Method::GET, &path)).await, expected, "{path}");
    }
    let client = luthier_client::Client::new(&format!("http://{}", service.address), &stranger).unwrap();
    let own = client.upload(&service.dir.path().join("upload"), "own.jsonl").await.unwrap().id;
    for field in ["init_adapter", "resume_from"] {
        let spec = json!({ "model": "a/b", "training_file": own, field: checkpoint });
        assert_eq!(refusal(as_stranger(Method::POST, JOBS).json(&spec)).await, "400 checkpoint_not_found");
    }
    assert_eq!(service.client.job(job).await.unwrap(), ended);
}

#[tokio::test]
async fn paths_work_only_under_a_projects_roots_and_its_hub_token_is_never_shown() {
    let service = Service::start(Config::default()).await;
    let key = service.project("team").await;
    let at = |name: &str| service.dir.path().join(name).display().to_string();
    let create = |model: &str, file: &str| {
        let spec = json!({ "model": at(model), "training_file": at(file) });
        service.anonymous(Method::POST, JOBS).bearer_auth(&key).json(&spec)
    };
    let change = |change| service.post("/v1/projects/team", change);
    assert_eq!(refusal(create("shared/model", "shared/rows")).await, "400 source_not_allowed");
    assert_eq!(refusal(change(json!({ "roots": ["relative"] }))).await, "400 invalid_root");

    let project = success(change(json!({ "roots": [at("shared"), at("storage")], "hub_token": "hf_secret" }))).await;
    let job = success(create("shared/model", "shared/rows")).await;
    for (model, file) in [("model", "shared/rows"), ("shared/model", "upload"), ("shared/model", "storage/projects")] {
        assert_eq!(refusal(create(model, file)).await, "400 source_not_allowed", "{model} {file}");
    }
    let grants = service.db.job_grants(job["id"].as_str().unwrap()).await.unwrap();
    assert_eq!((grants.roots.len(), grants.hub_token.as_deref(), grants.operator), (2, Some("hf_secret"), false));
    let refused = change(json!({ "hub_token": "hf_secret x" })).send().await.unwrap().json().await.unwrap();
    let me = success(service.anonymous(Method::GET, "/v1/me").bearer_auth(&key)).await;
    assert_eq!((&me["project"], &project["has_hub_token"]), (&project, &json!(true)));
    assert!(
        ![project, job, refused, service.get("/v1/projects").await].iter().any(|r| r.to_string().contains("hf_sec"))
    );

    assert_eq!(success(change(json!({ "roots": [] }))).await["has_hub_token"], true);
    assert_eq!(success(change(json!({ "hub_token": "" }))).await["has_hub_token"], false);
    assert_eq!(refusal(create("shared/model", "shared/rows")).await, "400 source_not_allowed");

    // An admin key may name any folder as the model, and that opens it for nothing else.
    let file = service.spec().await.training_file;
    success(service.post(JOBS, json!({ "model": at("model"), "training_file": file }))).await;
    let inside = json!({ "model": at("model"), "training_file": at("model/rows") });
    assert_eq!(refusal(service.post(JOBS, inside)).await, "400 source_not_allowed");
}

#[tokio::test]
async fn the_first_key_is_kept_for_its_owner_and_a_changed_key_replaces_the_old() {
    let Service { db, dir, .. } = &Service::start(Config::default()).await;
    let generated = install_admin_key(db, None, dir.path()).await.unwrap();
    assert_eq!(install_admin_key(db, None, dir.path()).await.unwrap(), generated);
    assert_eq!(dir.path().join(API_KEY_FILE).metadata().unwrap().mode() & 0o777, 0o600);
    assert!(db.authenticate(&generated).await.unwrap().unwrap().admin);

    std::fs::remove_file(dir.path().join(API_KEY_FILE)).unwrap();
    let regenerated = install_admin_key(db, None, dir.path()).await.unwrap();
    // Users export the generated key for their clients, so the server often gets it as its variable too.
    install_admin_key(db, Some(&regenerated), dir.path()).await.unwrap();
    install_admin_key(db, Some("changed"), dir.path()).await.unwrap();
    assert!(db.authenticate("changed").await.unwrap().unwrap().admin);
    for old in [&generated, &regenerated, crate::KEY] {
        assert!(db.authenticate(old).await.unwrap().is_none());
    }
    assert!(install_admin_key(db, Some(""), dir.path()).await.is_err());
}

#[tokio::test]
async fn probes_need_no_key_and_an_outage_is_told_from_a_fault() {
    let mut service = Service::start(Config::default()).await;
    service.client.ready().await.unwrap();
    let job = service.train().await.job_id;
    service.client.job(&job).await.unwrap();
    let metrics = service.anonymous(Method::GET, "/metrics").send().await.unwrap().text().await.unwrap();
    assert!(metrics.contains("luthier_jobs{status=\"running\"} 1\n"), "{metrics}");
    assert!(
        metrics.contains("luthier_workers 0\n") && metrics.contains("luthier_tasks{kind=\"chat\"} 0\n"),
        "{metrics}"
    );
    assert!(metrics.contains("route=\"/v1/fine_tuning/jobs/{id}\"") && !metrics.contains(&job), "{metrics}");

    service.postgres = None;
    assert_eq!(service.anonymous(Method::GET, "/healthz").send().await.unwrap().status(), 200);
    for path in ["/readyz", JOBS] {
        assert_eq!(refusal(service.request(Method::GET, path)).await, "503 database_unavailable");
    }
}

#[tokio::test]
async fn a_clients_key_in_the_servers_variable_is_refused_also_once_it_is_revoked() {
    let service = Service::start(Config::default()).await;
    let key = success(service.post("/v1/keys", json!({ "name": "leaked" }))).await;
    service.db.revoke_key(key["id"].as_str().unwrap()).await.unwrap();
    let secret = key["secret"].as_str().unwrap();
    let refused = install_admin_key(&service.db, Some(secret), service.dir.path()).await.unwrap_err().to_string();
    assert!(refused.contains("LUTHIER_API_KEY") && !refused.contains(secret), "{refused}");
    assert!(service.db.authenticate(secret).await.unwrap().is_none());
    assert!(service.db.authenticate(crate::KEY).await.unwrap().unwrap().admin);
}
