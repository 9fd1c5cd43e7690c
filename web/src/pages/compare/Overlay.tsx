import { useQueries, type UseQueryResult } from "@tanstack/react-query";
import { useMemo } from "react";
import { loadCurves, type Curves } from "../../api/history";
import type { Job } from "../../api/types";
import { Chart } from "../../charts/Chart";
import { hasValues, METRICS, type Line, type MetricName } from "../../charts/series";
import { useView, ViewControls } from "../../charts/view";
import { distinctNames, isActive } from "../../lib/job";
import { useRoute } from "../../lib/router";
import { Segmented } from "../../ui/Controls";
import { Card } from "../../ui/Layout";
import { Loading, Problem } from "../../ui/States";

/** Epochs and tokens put jobs with different batch sizes on one scale. */
const AXES = [
  ["step", "Step"],
  ["epoch", "Epoch"],
  ["tokens", "Tokens"],
] as const;

type Axis = (typeof AXES)[number][0];

function positions({ steps, columns }: Curves, axis: Axis): number[] {
  if (axis === "step") return steps;
  let sum = 0;
  return (columns[axis] ?? []).map((value) => (axis === "tokens" ? (sum += value ?? 0) : (value ?? 0)));
}

const combine = (results: UseQueryResult<{ curves: Curves }>[]) => ({
  curves: results.map(({ data }) => data?.curves),
  pending: results.some(({ isPending }) => isPending),
  error: results.find(({ error, data }) => error && !data)?.error ?? null,
});

export function Overlay({ jobs }: { jobs: Job[] }) {
  const { query, setQuery } = useRoute();
  const metric = (Object.keys(METRICS) as MetricName[]).find((name) => name === query.get("metric")) ?? "train_loss";
  const [axis] = AXES.find(([axis]) => axis === query.get("by")) ?? AXES[0];
  const pickers = (
    <div className="row">
      <select aria-label="Metric" value={metric} onChange={({ target }) => setQuery({ metric: target.value })}>
        {Object.entries(METRICS).map(([name, { title }]) => (
          <option key={name} value={name}>
            {title}
          </option>
        ))}
      </select>
      <Segmented label="Horizontal axis" options={AXES} value={axis} onChange={(by) => setQuery({ by })} />
    </div>
  );
  const { curves, pending, error } = useQueries({
    combine,
    queries: jobs.map((job) => ({
      queryKey: ["curves", job.id, job.status, metric, axis],
      queryFn: () => loadCurves(job.id, axis === "step" ? [metric] : [metric, axis]),
      refetchInterval: isActive(job) && 5000,
      structuralSharing: false,
      staleTime: 60_000,
    })),
  });
  const names = JSON.stringify(distinctNames(jobs));
  const lines = useMemo(
    () =>
      (JSON.parse(names) as string[]).flatMap((label, colour): Line[] => {
        const [run, y] = [curves[colour], curves[colour]?.columns[metric]];
        return run && hasValues(y) ? [{ label, colour, metric: METRICS[metric], x: positions(run, axis), y }] : [];
      }),
    [curves, names, metric, axis],
  );
  const view = useView([0, Math.max(1, ...lines.map(({ x }) => x.at(-1) ?? 0))], axis);
  return (
    <Card title="Curves" actions={<ViewControls view={view} />}>
      {pickers}
      <Problem error={error} />
      {lines.length ? (
        <Chart
          label={METRICS[metric].title}
          lines={lines}
          view={view}
          unit={AXES.find(([name]) => name === axis)?.[1]}
          tall
        />
      ) : pending ? (
        <Loading />
      ) : (
        <p className="waiting">None of these jobs has measured this.</p>
      )}
    </Card>
  );
}
