import { useMutation, useQuery } from "@tanstack/react-query";
import { Download as DownloadIcon, LoaderCircle } from "lucide-react";
import { useState, type ReactNode } from "react";
import { api, body } from "../../api/client";
import { byId, EVERYTHING, POLL_MS, useChange } from "../../api/queries";
import type { Checkpoint, Export, ExportFormat, Job } from "../../api/types";
import { bytes } from "../../lib/format";
import { defaultCheckpoint } from "../../lib/job";
import { save } from "../../lib/save";
import { CheckpointSelect } from "../../ui/CheckpointSelect";
import { Opens } from "../../ui/Dialog";
import { Findings } from "../../ui/Findings";
import { Problem } from "../../ui/States";

const EXPORTS: [ExportFormat, string, string][] = [
  ["merged", "Merged model", "The whole tuned model, for transformers or vLLM."],
  ["gguf_q8_0", "GGUF, 8-bit", "For Ollama, LM Studio and llama.cpp. Half the size."],
  ["gguf_f16", "GGUF, 16-bit", "The same at full quality."],
];

const isUnderway = ({ status }: Export) => status === "queued" || status === "running";

export function Download(props: { job: Job; checkpoints: Checkpoint[] }) {
  const trigger = (open: () => void) => (
    <button className="button" onClick={open}>
      <DownloadIcon /> Download
    </button>
  );
  return (
    <Opens title="Download" trigger={trigger}>
      {() => <Formats {...props} />}
    </Opens>
  );
}

function Formats({ job, checkpoints }: { job: Job; checkpoints: Checkpoint[] }) {
  const [chosen, setChosen] = useState(defaultCheckpoint(checkpoints)?.id);
  const checkpoint = checkpoints.find(({ id }) => id === chosen) ?? defaultCheckpoint(checkpoints);
  const exports = useQuery({
    queryKey: ["job", job.id, "exports"],
    queryFn: async () =>
      (
        await body(
          api.GET("/v1/fine_tuning/jobs/{id}/exports", { params: { path: { id: job.id }, query: EVERYTHING } }),
        )
      ).data,
    refetchInterval: ({ state }) => !!state.data?.some(isUnderway) && POLL_MS / 2,
  });
  const start = useChange((format: ExportFormat) =>
    api.POST("/v1/fine_tuning/jobs/{id}/exports", { ...byId(job.id), body: { format, checkpoint: checkpoint?.id } }),
  );
  const metrics = useMutation({
    mutationFn: async (format: "csv" | "tensorboard") => {
      const params = { path: { id: job.id }, query: { format } };
      const file = await body(api.GET("/v1/fine_tuning/jobs/{id}/metrics", { params, parseAs: "blob" }));
      save(file, format === "csv" ? `${job.id}.csv` : `events.out.tfevents.${job.created_at}.${job.id}`);
    },
  });
  if (!checkpoint) return null;
  return (
    <>
      <CheckpointSelect checkpoints={checkpoints} value={checkpoint.id} onChange={setChosen} />
      <ul className="formats">
        <Format name="Adapter" about="Only what was trained. PEFT and vLLM load it on top of the base model.">
          <a className="button primary" href={checkpoint.download_url}>
            Download
          </a>
        </Format>
        {EXPORTS.map(([format, name, about]) => {
          const made = exports.data?.find((made) => made.format === format && made.checkpoint_id === checkpoint.id);
          return (
            <Format key={format} name={name} about={made?.waiting_for ?? about} made={made}>
              {made?.download_url ? (
                <a className="button primary" href={made.download_url}>
                  Download {bytes(made.bytes)}
                </a>
              ) : made && isUnderway(made) ? (
                <span className="row hint" role="status">
                  <LoaderCircle className="spin" /> Preparing
                </span>
              ) : (
                <button className="button" onClick={() => start.mutate(format)}>
                  {made ? "Try again" : "Prepare"}
                </button>
              )}
            </Format>
          );
        })}
        <Format name="Metrics" about="Every step of the job.">
          <button className="button" onClick={() => metrics.mutate("csv")}>
            CSV
          </button>
          <button className="button" onClick={() => metrics.mutate("tensorboard")}>
            TensorBoard
          </button>
        </Format>
      </ul>
      <Problem error={start.error ?? metrics.error ?? exports.error} />
    </>
  );
}

function Format({ name, about, made, children }: { name: string; about: string; made?: Export; children: ReactNode }) {
  return (
    <li aria-label={name}>
      <div>
        <strong>{name}</strong>
        <p className="hint">{about}</p>
      </div>
      <div className="row">{children}</div>
      <Findings findings={made?.error?.findings ?? []} />
    </li>
  );
}
