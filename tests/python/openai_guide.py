"""Fine-tunes and chats in the steps of OpenAI's guide. It knows the service by OPENAI_BASE_URL and OPENAI_API_KEY."""

import sys
import time

from openai import OpenAI

model, data, taught = sys.argv[1:]
client = OpenAI()

with open(data, "rb") as rows:
    file = client.files.create(file=rows, purpose="fine-tune")
client.files.wait_for_processing(file.id)

settings = {"n_epochs": 25, "batch_size": "auto", "learning_rate_multiplier": 50}
job = client.fine_tuning.jobs.create(
    training_file=file.id,
    model=model,
    suffix="guide",
    method={"type": "supervised", "supervised": {"hyperparameters": settings}},
)
while job.status not in ("succeeded", "failed", "cancelled"):
    time.sleep(0.1)
    job = client.fine_tuning.jobs.retrieve(job.id)
assert job.status == "succeeded", job.error
assert len(client.fine_tuning.jobs.list_events(fine_tuning_job_id=job.id, limit=10).data) == 10
assert client.files.content(job.result_files[0]).text.startswith("step,")

messages = [{"role": "user", "content": "Say 3 again."}]
completion = client.chat.completions.create(model=job.fine_tuned_model, messages=messages, temperature=0)
assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == (taught, "stop"), completion

chunks = list(
    client.chat.completions.create(
        model=job.fine_tuned_model,
        messages=messages,
        temperature=0,
        stream=True,
        stream_options={"include_usage": True},
    )
)
assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == taught
assert chunks[-2].choices[0].finish_reason == "stop" and chunks[-1].usage == completion.usage

checkpoint = client.fine_tuning.jobs.checkpoints.list(job.id).data[0].fine_tuned_model_checkpoint
with client.chat.completions.stream(model=checkpoint, messages=messages, temperature=0) as stream:
    assert stream.get_final_completion().choices[0].message.content == taught

base = client.chat.completions.create(model=model, messages=messages, temperature=0, max_completion_tokens=8)
assert base.choices[0].finish_reason == "length" and base.usage.completion_tokens == 8, base
assert {job.fine_tuned_model, checkpoint, model} <= {listed.id for listed in client.models.list()}
assert client.models.retrieve(model).id == model
