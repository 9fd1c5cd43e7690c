import { useQueries, type UseQueryResult } from "@tanstack/react-query";
import { useMemo } from "react";
import { loadCurves, type Curves } from "../../api/history";
import { Chart } from "../../charts/Chart";
import { hasValues, METRICS, type Line, type MetricName } from "../../charts/series";
import { useView, ViewControls } from "../../charts/view";
import { isActive } from "../../lib/job";
import { useRoute } from "../../lib/router";
import { Segmented } from "../../ui/Controls";
import { Card } from "../../ui/Layout";
import { Loading, Problem } from "../../ui/States";
import { EACH_JOB, shortPath, type Comparison } from "./runs";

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

export function Overlay({ comparison, pointed }: { comparison: Comparison; pointed?: string }) {
  const { runs, differing, colourBy } = comparison;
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
      {differing.length > 0 && (
        <select aria-label="Colour" value={colourBy} onChange={({ target }) => setQuery({ colour: target.value })}>
          {[EACH_JOB, ...differing].map((path) => (
            <option key={path} value={path}>
              Colour by {shortPath(path)}
            </option>
          ))}
        </select>
      )}
    </div>
  );
  const { curves, pending, error } = useQueries({
    combine,
    queries: runs.map(({ job }) => ({
      queryKey: ["curves", job.id, job.status, metric, axis],
      queryFn: () => loadCurves(job.id, axis === "step" ? [metric] : [metric, axis]),
      refetchInterval: isActive(job) && 5000,
      structuralSharing: false,
      staleTime: 60_000,
    })),
  });
  // As text, so that a job's news alone does not redraw the chart.
  const looks = JSON.stringify(runs.map(({ name, colour, group }) => ({ label: name, colour, group })));
  const lines = useMemo(
    () =>
      (JSON.parse(looks) as Pick<Line, "label" | "colour" | "group">[]).flatMap((look, index): Line[] => {
        const [run, y] = [curves[index], curves[index]?.columns[metric]];
        return run && hasValues(y) ? [{ ...look, metric: METRICS[metric], x: positions(run, axis), y }] : [];
      }),
    [curves, looks, metric, axis],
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
          pointed={pointed}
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
