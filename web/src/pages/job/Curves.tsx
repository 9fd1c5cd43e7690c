import { useMemo, type ReactNode } from "react";
import { numberIn, type History } from "../../api/history";
import type { Checkpoint, Job } from "../../api/types";
import { Chart } from "../../charts/Chart";
import { hasValues, METRICS, type Line, type MetricName } from "../../charts/series";
import { useView, ViewControls } from "../../charts/view";
import { hasEnded, isActive } from "../../lib/job";
import { Card } from "../../ui/Layout";

/** A chart's title, and the label of each metric in it. Those that a job lacks are left out. */
const CHARTS: [string, Partial<Record<MetricName, string>>][] = [
  ["Loss", { train_loss: "Training", valid_loss: "Validation" }],
  ["Learning rate", { learning_rate: "Rate" }],
  ["Gradient norm", { grad_norm: "Before clipping" }],
  [
    "Accuracy",
    {
      train_mean_token_accuracy: "Train",
      valid_mean_token_accuracy: "Valid",
      valid_exact_match: "Exact",
    },
  ],
  ["Tokens a second", { tokens_per_second: "Speed" }],
  ["Memory", { memory_bytes: "In use" }],
  ["Preference accuracy", { reward_accuracy: "Training", valid_reward_accuracy: "Validation" }],
  ["Rewards", { reward_chosen: "Chosen", reward_rejected: "Rejected", reward_margin: "Margin" }],
];

type CurvesProps = Pick<History, "curves" | "messages"> & { job: Job; checkpoints: Checkpoint[]; children: ReactNode };

/** `children` go between the loss and the lesser charts. */
export function Curves({ job, curves, messages, checkpoints, children }: CurvesProps) {
  const view = useView([curves.steps[0] ?? 0, curves.steps.at(-1) ?? 1]);
  const [loss, ...others] = useMemo(() => {
    const charts = CHARTS.map(([title, labels]) => {
      const lines = Object.entries(labels).flatMap(([name, label], colour): Line[] => {
        const y = curves.columns[name];
        return hasValues(y) ? [{ label, colour, metric: METRICS[name as MetricName], x: curves.steps, y }] : [];
      });
      return { title, lines };
    });
    return charts.filter((chart, index) => index === 0 || chart.lines.length);
  }, [curves]);
  const marks = useMemo(
    () => ({
      checkpoints: checkpoints.map((checkpoint) => checkpoint.step_number),
      resumes: messages.flatMap((message) => numberIn(message, "finished_steps") || []),
    }),
    [checkpoints, messages],
  );

  if (!loss?.lines.length) {
    return (
      <>
        {!hasEnded(job) && (
          <Card title="Loss">
            <p className={isActive(job) ? "waiting live" : "waiting"}>
              <strong>The curve starts with the first step</strong>
              {messages.at(-1)?.message}
            </p>
          </Card>
        )}
        {children}
      </>
    );
  }
  const hint = "How wrong the model still is: lower is better. Drag across a chart to zoom.";
  return (
    <>
      <Card title="Loss" hint={hint} actions={<ViewControls view={view} />}>
        <Chart label="Loss" lines={loss.lines} view={view} marks={marks} tall />
      </Card>
      {children}
      <div className="charts">
        {others.map(({ title, lines }) => (
          <Card key={title} title={title}>
            <Chart label={title} lines={lines} view={view} marks={marks} />
          </Card>
        ))}
      </div>
    </>
  );
}
