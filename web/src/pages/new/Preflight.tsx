import { CircleAlert, CircleCheck, CircleDashed, Lightbulb, LoaderCircle, Play, WandSparkles } from "lucide-react";
import { ApiError } from "../../api/client";
import type { Preview } from "../../api/types";
import { missingRole, ROLES } from "../../lib/columns";
import { bytes, compact, count, duration, plural } from "../../lib/format";
import { DataPreview } from "../../ui/DataPreview";
import { Findings } from "../../ui/Findings";
import { CopyAsCode } from "../../ui/JobParts";
import { Card, Figure } from "../../ui/Layout";
import { Loading, Problem } from "../../ui/States";
import { Step } from "./DataStep";
import type { Draft } from "./draft";
import { fixesFor, tipsFor, type Fix } from "./fixes";
import type { Check } from "./NewJobPage";

interface PreflightProps {
  draft: Draft;
  check: Check;
  columns: string[];
  creation: { isPending: boolean; error: Error | null };
  onStart: () => void;
}

function verdict({ spec }: Draft, { complete, current, error, preview }: Check) {
  const role = missingRole(spec);
  const errors = preview?.findings.filter(({ severity }) => severity === "error").length;
  if (role) return { icon: CircleDashed, tone: "idle", text: `Choose a column as the ${ROLES[role].toLowerCase()}` };
  if (!complete) return { icon: CircleDashed, tone: "idle", text: "Add your examples to begin" };
  if (!current) return { icon: LoaderCircle, tone: "busy", text: "Checking every row" };
  if (error || !preview) return { icon: CircleAlert, tone: "error", text: "The job could not be checked" };
  if (errors) return { icon: CircleAlert, tone: "error", text: `${plural(errors, "thing")} to fix first` };
  return { icon: CircleCheck, tone: "ready", text: "Ready to train" };
}

export function Preflight({ draft, check, columns, creation, onStart }: PreflightProps) {
  const { icon: Icon, tone, text } = verdict(draft, check);
  const preview = check.complete ? check.preview : undefined;
  const button = ({ label, changes }: Fix) => (
    <button key={label} type="button" className="button small" onClick={() => draft.change(changes)}>
      <WandSparkles /> {label}
    </button>
  );
  // With no worker there is no check, yet a job may be queued for the worker that it will start.
  const mayStart =
    tone === "ready" || (tone === "error" && check.error instanceof ApiError && check.error.code === "no_worker");
  return (
    <div className="preflight">
      <Card title={<Step number={4} name="Check and start" />}>
        <p className={`verdict ${tone}`} role="status">
          <Icon className={tone === "busy" ? "spin" : undefined} /> {text}
        </p>
        {tone === "idle" && (
          <p className="hint">
            Before anything runs, Luthier reads every row, shows you what the model will learn, and says how long that
            will take.
          </p>
        )}
        {tone === "busy" && !preview && <Loading />}
        {tone === "error" && <Problem error={check.error} retry={check.refetch} />}
        {preview && (
          <div className={check.current ? "stack" : "stack stale"}>
            <Findings findings={preview.findings} actions={(finding) => fixesFor(finding, columns).map(button)} />
            <Figures preview={preview} />
            {preview.training && <DataPreview data={preview.training} />}
            {tipsFor(preview, draft.spec).map((tip) => (
              <div key={tip.label} className="notice">
                <Lightbulb />
                <div>
                  <p>{tip.why}</p>
                  <div className="row">{button(tip)}</div>
                </div>
              </div>
            ))}
          </div>
        )}
        <Problem error={creation.error} />
        <footer className="row end">
          <CopyAsCode spec={draft.spec} disabled={!check.complete} />
          <button type="button" className="button primary" disabled={!mayStart || creation.isPending} onClick={onStart}>
            <Play /> Start training
          </button>
        </footer>
      </Card>
    </div>
  );
}

function Figures({ preview: { training, validation, total_steps, estimate } }: { preview: Preview }) {
  if (!training) return null;
  return (
    <>
      <dl className="figures small">
        <Figure
          label="Rows"
          value={count(training.rows)}
          note={validation && `and ${count(validation.rows)} to validate`}
        />
        <Figure label="Steps" value={count(total_steps)} note={`${compact(training.tokens)}  tokens`} />
        {estimate && (
          <>
            <Figure label="Time" value={duration(estimate.seconds)} note="estimated" />
            <Figure
              label="Memory"
              value={bytes(estimate.memory_bytes)}
              note={`of ${bytes(estimate.device_memory_bytes)}`}
            />
          </>
        )}
      </dl>
      {estimate && (
        <p className="hint">
          On {estimate.device}, in {estimate.precision}.
        </p>
      )}
    </>
  );
}
