import { useQuery } from "@tanstack/react-query";
import { MessagesSquare } from "lucide-react";
import { useState } from "react";
import { checkpointsQuery, jobQuery, recentJobsQuery } from "../../api/queries";
import type { Checkpoint, Job } from "../../api/types";
import { examples } from "../../lib/columns";
import { defaultCheckpoint, distinctNames } from "../../lib/job";
import { link, useRoute } from "../../lib/router";
import { CheckpointSelect } from "../../ui/CheckpointSelect";
import { Field } from "../../ui/Controls";
import { Page } from "../../ui/Layout";
import { Empty, Loaded } from "../../ui/States";
import { Chat } from "./Chat";
import type { Sampling } from "./conversation";

const LENGTHS = [64, 128, 256, 512, 1024];

export function PlaygroundPage() {
  const { query } = useRoute();
  // A newer job would take the place of the default one, and of its conversation.
  const recent = useQuery({ ...recentJobsQuery, refetchOnWindowFocus: false });
  const start = (
    <a className="button primary" href={link("/new")}>
      New job
    </a>
  );
  return (
    <Page title="Playground" lead="Ask once, and see the model answer before and after tuning.">
      <Loaded query={recent}>
        {(jobs) => {
          const trained = jobs.filter((job) => job.metrics);
          const id = query.get("job") ?? (trained.find((job) => job.fine_tuned_model) ?? trained[0])?.id;
          return id ? (
            <Loader key={id} id={id} jobs={trained} />
          ) : (
            <Empty icon={MessagesSquare} title="No model to talk to yet" action={start}>
              As soon as a job has saved a checkpoint, you can try it here.
            </Empty>
          );
        }}
      </Loaded>
    </Page>
  );
}

function Loader({ id, jobs }: { id: string; jobs: Job[] }) {
  const job = useQuery({ ...jobQuery(id), refetchInterval: false });
  const checkpoints = useQuery(checkpointsQuery(id));
  return (
    <Loaded query={job}>
      {(job) => <Loaded query={checkpoints}>{(saved) => <Bench job={job} jobs={jobs} checkpoints={saved} />}</Loaded>}
    </Loaded>
  );
}

function Bench({ job, jobs, checkpoints }: { job: Job; jobs: Job[]; checkpoints: Checkpoint[] }) {
  const { query, setQuery } = useRoute();
  const { questions, instruction } = examples(job.preflight?.first_rows, job);
  const [sampling, setSampling] = useState<Sampling>({ instruction, temperature: 0, maxTokens: 256 });
  const change = (changes: Partial<Sampling>) => setSampling({ ...sampling, ...changes });
  const checkpoint = checkpoints.find(({ id }) => id === query.get("checkpoint")) ?? defaultCheckpoint(checkpoints);
  const choices = jobs.some(({ id }) => id === job.id) ? jobs : [job, ...jobs];
  const names = distinctNames(choices);
  const samples = job.evaluation?.sample_prompts ?? [];
  return (
    <div className="playground">
      <div className="card">
        <Field label="Job">
          {(control) => (
            <select
              {...control}
              value={job.id}
              onChange={({ target }) => setQuery({ job: target.value, checkpoint: undefined })}
            >
              {choices.map(({ id }, index) => (
                <option key={id} value={id}>
                  {names[index]}
                </option>
              ))}
            </select>
          )}
        </Field>
        {checkpoint && (
          <CheckpointSelect
            checkpoints={checkpoints}
            value={checkpoint.id}
            onChange={(checkpoint) => setQuery({ checkpoint })}
          />
        )}
        <Field label="Instruction" hint="The system prompt. Use the one that training had.">
          {(control) => (
            <textarea
              {...control}
              rows={2}
              value={sampling.instruction}
              onChange={({ target }) => change({ instruction: target.value })}
            />
          )}
        </Field>
        <Field label={`Temperature: ${sampling.temperature}`} hint="At 0 the answer is always the same.">
          {(control) => (
            <input
              {...control}
              type="range"
              max={1.5}
              step={0.1}
              value={sampling.temperature}
              onChange={({ target }) => change({ temperature: target.valueAsNumber })}
            />
          )}
        </Field>
        <Field label="Longest answer">
          {(control) => (
            <select
              {...control}
              value={sampling.maxTokens}
              onChange={({ target }) => change({ maxTokens: Number(target.value) })}
            >
              {LENGTHS.map((tokens) => (
                <option key={tokens} value={tokens}>
                  {tokens} tokens
                </option>
              ))}
            </select>
          )}
        </Field>
      </div>
      {checkpoint ? (
        <Chat
          job={job}
          checkpoint={checkpoint}
          sampling={sampling}
          suggestions={samples.length ? samples.slice(0, 3) : questions}
        />
      ) : (
        <Empty icon={MessagesSquare} title="This job has no checkpoint">
          You can try it once it has saved one.
        </Empty>
      )}
    </div>
  );
}
