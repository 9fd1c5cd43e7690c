import type { Job, Preview } from "../../api/types";
import { get, set, specOf, type Spec } from "../../lib/spec";

const LIMIT = "hyperparameters.max_seq_len";

/** The form's state: only what the user has set. */
export interface Draft {
  spec: Spec;
  /** The same with the server's defaults, once it has been checked. */
  resolved: Preview["spec"];
  /** Takes values by their paths. */
  change: (changes: Spec) => void;
}

/** A job's settings, less the length limit if the server worked that out from its data. */
export function cloneOf(job: Job): Spec {
  const spec = set(specOf(job), "evaluation.sample_prompts", job.evaluation?.sample_prompts ?? []);
  const longest = Math.max(job.preflight?.training?.longest ?? 0, job.preflight?.validation?.longest ?? 0);
  const shapesRows = get(spec, "data.concatenate") || (get(spec, "data.overlong") ?? "reject") !== "reject";
  const { training } = job.preflight ?? {};
  const isDerived = !shapesRows && training && training.sequences <= training.rows && get(spec, LIMIT) === longest;
  return isDerived ? set(spec, LIMIT, undefined) : spec;
}
