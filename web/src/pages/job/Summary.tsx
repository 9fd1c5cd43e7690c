import type { Curves } from "../../api/history";
import type { Checkpoint, Job } from "../../api/types";
import { bytes, compact, count, loss, duration, percent } from "../../lib/format";
import { JobProgress } from "../../ui/JobParts";
import { Figure } from "../../ui/Layout";
import { TimeUntil } from "../../ui/Time";

/** The step of the lowest validation loss, that loss, and the latest. */
function validation(curves: Curves | undefined) {
  const losses = curves?.columns.valid_loss ?? [];
  const lowest = losses.reduce((low: number, value) => Math.min(low, value ?? Infinity), Infinity);
  const latest = losses.findLast((value) => value !== null);
  return latest === undefined ? undefined : { latest, lowest, step: curves?.steps[losses.indexOf(lowest)] };
}

export function Summary({ job, checkpoints, curves }: { job: Job; checkpoints: Checkpoint[]; curves?: Curves }) {
  const { metrics, estimated_finish, finished_at } = job;
  if (!metrics) return null;
  const valid = validation(curves);
  const first = curves?.columns.train_loss?.[0];
  return (
    <section className="card" aria-label="Progress">
      <dl className="figures">
        <Figure
          label="Step"
          value={count(metrics.step)}
          note={`of ${count(metrics.total_steps)} · epoch ${metrics.epoch.toFixed(1)}`}
        />
        {finished_at ? (
          <Figure
            label="Ended after"
            value={duration(finished_at - job.created_at)}
            note={`${compact(job.trained_tokens)} tokens`}
          />
        ) : (
          <Figure
            label="Time left"
            value={estimated_finish ? <TimeUntil at={estimated_finish} /> : "–"}
            note={`${percent(metrics.step / metrics.total_steps)} done`}
          />
        )}
        <Figure label="Training loss" value={loss(metrics.train_loss)} note={first != null && `from ${loss(first)}`} />
        {valid && (
          <Figure
            label="Validation loss"
            value={loss(valid.latest)}
            note={
              valid.latest === valid.lowest
                ? "the lowest of the run"
                : `${loss(valid.lowest)} at step ${count(valid.step)}`
            }
          />
        )}
        <Figure
          label="Tokens a second"
          value={compact(metrics.tokens_per_second)}
          note={`in ${bytes(metrics.memory_bytes)}`}
        />
      </dl>
      <JobProgress job={job} checkpoints={checkpoints.map((checkpoint) => checkpoint.step_number)} />
    </section>
  );
}
