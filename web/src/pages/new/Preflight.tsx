import {
  CircleAlert,
  CircleCheck,
  CircleDashed,
  CircleHelp,
  Lightbulb,
  LoaderCircle,
  Play,
  WandSparkles,
} from "lucide-react";
import { ApiError } from "../../api/client";
import type { Finding, Preview } from "../../api/types";
import { missingRole, ROLES } from "../../lib/columns";
import { bytes, compact, count, duration } from "../../lib/format";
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

/** Columns with names of their own are no fault of the user's, and the form can ask about them in plain words. */
const isQuestion = ({ code }: Finding, { first_rows }: Preview) => code === "unknown_columns" && !!first_rows;

function verdict({ spec }: Draft, { complete, current, error, preview }: Check) {
  const role = missingRole(spec);
  const errors = preview?.findings.filter(({ severity }) => severity === "error") ?? [];
  if (role) return { icon: CircleDashed, tone: "idle", text: `Choose a column as the ${ROLES[role].toLowerCase()}` };
  if (!complete) return { icon: CircleDashed, tone: "idle", text: "Add your examples to begin" };
  if (!current) return { icon: LoaderCircle, tone: "busy", text: "Checking every row" };
  if (error || !preview) return { icon: CircleAlert, tone: "error", text: "The job could not be checked" };
  if (errors.length && errors.every((finding) => isQuestion(finding, preview)))
    return { icon: CircleHelp, tone: "asking", text: "What do the columns mean?" };
  if (errors.length)
    return {
      icon: CircleAlert,
      tone: "error",
      text: errors.length > 1 ? "Some things to fix first" : "One thing to fix first",
    };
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
  const fixes = (finding: Finding) => fixesFor(finding, columns).map(button);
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
            {tone === "asking" && (
              <div className="stack tight">
                <p>Choose a use above each column, or take this guess.</p>
                <div className="row">
                  {preview.findings
                    .filter((finding) => isQuestion(finding, preview))
                    .slice(0, 1)
                    .flatMap(fixes)}
                </div>
              </div>
            )}
            <Findings
              findings={preview.findings.filter((finding) => tone === "error" || !isQuestion(finding, preview))}
              actions={fixes}
            />
            <Figures preview={preview} />

            {tipsFor(preview, draft.spec).map((tip) => (
              <div key={tip.label} className="notice tip">
                <Lightbulb />
                <p>
                  {tip.why}{" "}
                  <button type="button" className="link" onClick={() => draft.change(tip.changes)}>
                    {tip.label}
                  </button>
                </p>
              </div>
            ))}
            {preview.training && <DataPreview data={preview.training} />}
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
        <Figure label="Steps" value={count(total_steps)} note={`${compact(training.tokens)} tokens an epoch`} />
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
