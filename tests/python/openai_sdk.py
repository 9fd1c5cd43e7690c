"""Drives a running service with OpenAI's own SDK, which finds it through OPENAI_BASE_URL and OPENAI_API_KEY."""

import hashlib
import io
import sys
import time
import urllib.request
import zipfile
from pathlib import Path

import openai

model, data = sys.argv[1], Path(sys.argv[2])
client = openai.OpenAI(max_retries=0)
jobs = client.fine_tuning.jobs


def wait_for(job_id, status):
    while (job := jobs.retrieve(job_id)).status != status:
        assert job.status not in ("succeeded", "failed", "cancelled"), job
        time.sleep(0.05)
    return job


def error_of(kind, call):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


file = client.files.create(file=data, purpose="fine-tune")
assert (file.filename, file.bytes) == (data.name, data.stat().st_size)
assert client.files.content(file.id).content == data.read_bytes()

md5 = hashlib.md5(data.read_bytes()).hexdigest()
upload = client.uploads.upload_file_chunked(
    file=data, mime_type="text/jsonl", purpose="fine-tune", part_size=1000, md5=md5
)
assert upload.status == "completed" and client.files.content(upload.file.id).content == data.read_bytes()
abandoned = client.uploads.create(bytes=2, filename="half.jsonl", mime_type="text/jsonl", purpose="fine-tune")
part = client.uploads.parts.create(abandoned.id, data=b"{")
error_of(openai.BadRequestError, lambda: client.uploads.complete(abandoned.id, part_ids=[part.id]))
assert client.uploads.cancel(abandoned.id).status == "cancelled"

job = jobs.create(
    model=model,
    training_file=upload.file.id,
    suffix="sdk",
    metadata={"team": "strings"},
    method={"type": "supervised", "supervised": {"hyperparameters": {"n_epochs": 2, "batch_size": "auto"}}},
)
job = wait_for(job.id, "succeeded")
assert "sdk" in job.fine_tuned_model and job.trained_tokens > 0 and job.hyperparameters.n_epochs == 2

# Small pages, so that the SDK has to follow them.
steps = [event.data["step"] for event in jobs.list_events(job.id, limit=2) if event.type == "metrics"]
assert steps == [6, 5, 4, 3, 2, 1], steps
checkpoints = list(jobs.checkpoints.list(job.id, limit=1))
assert [checkpoint.step_number for checkpoint in checkpoints] == [6, 3]
with urllib.request.urlopen(checkpoints[0].download_url) as download:
    archive = zipfile.ZipFile(io.BytesIO(download.read()))
assert archive.testzip() is None
assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= set(archive.namelist())

endless = jobs.create(model=model, training_file=file.id, extra_body={"hyperparameters": {"max_steps": 1_000_000}})
wait_for(endless.id, "running")
jobs.pause(endless.id)
wait_for(endless.id, "paused")
# An accepted job has its own copy of the data.
assert client.files.delete(file.id).deleted
paused_after = jobs.retrieve(endless.id).metrics or {"step": 0}
jobs.resume(endless.id)
while (wait_for(endless.id, "running").metrics or {"step": 0})["step"] <= paused_after["step"]:
    time.sleep(0.05)
jobs.cancel(endless.id)
wait_for(endless.id, "cancelled")

assert [listed.id for listed in jobs.list(limit=1)] == [endless.id, job.id]
assert [listed.id for listed in jobs.list(metadata={"team": "strings"})] == [job.id]

error_of(openai.NotFoundError, lambda: jobs.retrieve("ftjob-absent"))
error_of(openai.AuthenticationError, client.with_options(api_key="wrong").fine_tuning.jobs.list)
typo = error_of(openai.BadRequestError, lambda: jobs.create(model=model, training_file=file.id, extra_body={"sead": 1}))
assert "sead" in typo.message and "seed" in typo.message

chat = {"model": job.fine_tuned_model, "messages": [{"role": "user", "content": "Hi"}]}
assert (
    error_of(openai.BadRequestError, lambda: client.chat.completions.create(**chat, logprobs=True)).param == "logprobs"
)
error_of(openai.NotFoundError, lambda: client.models.retrieve("gpt-4o"))
