import { keepPreviousData, useQuery } from "@tanstack/react-query";
import { useMemo, useState, type SubmitEvent } from "react";
import { api, ApiError, body } from "../../api/client";
import { jobQuery, SETTLED, useChange } from "../../api/queries";
import type { FirstRows, JobSpec, Preview } from "../../api/types";
import { examples, missingRole } from "../../lib/columns";
import { useSettled } from "../../lib/hooks";
import { link, navigate, useRoute } from "../../lib/router";
import { get, literal, set, setAll, type Spec } from "../../lib/spec";
import { Page } from "../../ui/Layout";
import { Loaded } from "../../ui/States";
import { DataStep } from "./DataStep";
import { cloneOf, type Draft } from "./draft";
import { DEFAULT_MODEL, ModelStep } from "./ModelStep";
import { Preflight } from "./Preflight";
import { SettingsStep } from "./SettingsStep";

const SAMPLES = "evaluation.sample_prompts";

export function NewJobPage() {
  const { query } = useRoute();
  const from = query.get("from");
  const source = useQuery({ ...jobQuery(from ?? ""), enabled: !!from, refetchInterval: false });
  return (
    <Page title="New job" lead="Show a model examples of what you want, and it learns to answer the same way.">
      {from ? (
        <Loaded query={source}>{(job) => <Form key={job.id} initial={cloneOf(job)} />}</Loaded>
      ) : (
        <Form initial={set({ model: DEFAULT_MODEL }, "training_file", query.get("file") ?? undefined)} />
      )}
    </Page>
  );
}

/** A spec that is refused at once has findings like any other. */
function asReport(error: unknown): Preview {
  if (error instanceof ApiError && error.status === 400) return { findings: error.findings };
  throw error;
}

/** Checks the spec once typing has stopped. `current` says that the report is about the spec as it is now. */
function usePreflight(spec: Spec) {
  const settled = useSettled(spec, 350);
  const isComplete = (spec: Spec) => !!spec.model && !!spec.training_file && !missingRole(spec);
  const check = useQuery({
    queryKey: ["preview", literal(settled)],
    queryFn: async ({ signal }) => ({
      file: settled.training_file,
      preview: await body(api.POST("/v1/fine_tuning/preview", { body: settled as JobSpec, signal })).catch(asReport),
    }),
    enabled: isComplete(settled),
    placeholderData: keepPreviousData,
    gcTime: 0,
    ...SETTLED,
  });
  const current = literal(settled) === literal(spec) && !check.isPlaceholderData && !check.isFetching;
  const preview = check.data?.file === spec.training_file ? check.data?.preview : undefined;
  return { preview, error: check.error, refetch: check.refetch, complete: isComplete(spec), current };
}

export type Check = ReturnType<typeof usePreflight>;

function Form({ initial }: { initial: Spec }) {
  const [chosen, setChosen] = useState(initial);
  // Kept here, as a later check that fails early does not repeat them.
  const [seen, setSeen] = useState<{ file: unknown; rows: FirstRows }>();
  const rows = seen?.file === chosen.training_file ? seen?.rows : undefined;
  const spec = useMemo(() => {
    // Samples are asked with no instruction, and would mislead where training has one.
    const { questions, instruction } = examples(rows, chosen);
    return get(chosen, SAMPLES) || instruction || !questions.length ? chosen : set(chosen, SAMPLES, questions);
  }, [chosen, rows]);
  const check = usePreflight(spec);
  if (!rows && check.preview?.first_rows) setSeen({ file: chosen.training_file, rows: check.preview.first_rows });

  // The same spec sent twice, after a reply was lost, makes one job.
  const [formId] = useState(() => crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const [edits, setEdits] = useState(0);
  const create = useChange(() =>
    body(
      api.POST("/v1/fine_tuning/jobs", { body: spec as JobSpec, headers: { "Idempotency-Key": `${formId}-${edits}` } }),
    ),
  );
  const draft: Draft = {
    spec,
    resolved: check.preview?.spec,
    change(changes) {
      setChosen((before) => setAll(before, changes));
      setEdits((edits) => edits + 1);
      create.reset();
    },
  };
  const start = () => create.mutate(undefined, { onSuccess: (job) => navigate(link(`/jobs/${job.id}`)) });
  return (
    <form className="new-job" onSubmit={(event: SubmitEvent) => event.preventDefault()}>
      <div className="stack">
        <DataStep draft={draft} rows={rows} findings={check.preview?.findings ?? []} />
        <ModelStep draft={draft} />
        <SettingsStep draft={draft} />
      </div>
      <Preflight draft={draft} check={check} columns={rows?.columns ?? []} creation={create} onStart={start} />
    </form>
  );
}
