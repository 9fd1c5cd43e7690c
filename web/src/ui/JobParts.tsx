import { Code } from "lucide-react";
import { useState } from "react";
import { SERVICE } from "../api/client";
import type { Job, Status } from "../api/types";
import { snippets } from "../lib/snippets";
import type { Spec } from "../lib/spec";
import { CodeBlock, Segmented } from "./Controls";
import { Opens } from "./Dialog";

export const STATUS_NAMES: Record<Status, string> = {
  validating_files: "Checking",
  queued: "Queued",
  running: "Running",
  paused: "Paused",
  succeeded: "Succeeded",
  failed: "Failed",
  cancelled: "Cancelled",
};

export function StatusBadge({ job }: { job: Job }) {
  return <span className={`badge ${job.status}`}>{job.pause_requested ? "Pausing" : STATUS_NAMES[job.status]}</span>;
}

/** A string, with a fret at each of `frets`. All are fractions of its length. */
export function Progress(props: { label: string; value: number; tone?: string; frets?: number[] }) {
  return (
    <div
      className={`progress ${props.tone ?? ""}`}
      role="progressbar"
      aria-label={props.label}
      aria-valuenow={Math.floor(props.value * 100)}
    >
      <span style={{ width: `${props.value * 100}%` }} />
      {props.frets?.map((fret) => (
        <i key={fret} style={{ left: `${fret * 100}%` }} />
      ))}
    </div>
  );
}

const MAX_FRETS = 24;

export function JobProgress({ job, checkpoints = [] }: { job: Job; checkpoints?: number[] }) {
  const { step = 0, total_steps = 1 } = job.metrics ?? {};
  const frets = checkpoints.length > MAX_FRETS ? [] : checkpoints.map((saved) => saved / total_steps);
  return <Progress label="Steps trained" value={step / total_steps} tone={job.status} frets={frets} />;
}

const LANGUAGES = (["YAML", "curl", "Python"] as const).map((name) => [name, name] as const);

export function CopyAsCode({ spec, disabled }: { spec: Spec; disabled?: boolean }) {
  const [language, setLanguage] = useState<(typeof LANGUAGES)[number][0]>("YAML");
  const trigger = (open: () => void) => (
    <button type="button" className="button" disabled={disabled} onClick={open}>
      <Code /> Copy as code
    </button>
  );
  return (
    <Opens title="This job as code" trigger={trigger}>
      {() => (
        <>
          <Segmented label="Language" options={LANGUAGES} value={language} onChange={setLanguage} />
          <CodeBlock label={language} text={snippets(spec, SERVICE)[language]} />
          <p className="hint">
            {language === "YAML" ? "Save it as job.yaml and run " : "It reads your key from "}
            <code>{language === "YAML" ? "luthier submit job.yaml" : "LUTHIER_API_KEY"}</code>.
          </p>
        </>
      )}
    </Opens>
  );
}
