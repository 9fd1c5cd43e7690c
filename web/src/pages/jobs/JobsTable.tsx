import type { Job } from "../../api/types";
import { Sparkline } from "../../charts/Sparkline";
import { count, decimal, loss, shortModel } from "../../lib/format";
import { jobName } from "../../lib/job";
import { link } from "../../lib/router";
import { JobProgress, StatusBadge } from "../../ui/JobParts";
import { Table } from "../../ui/Layout";
import { Time, TimeUntil } from "../../ui/Time";

interface JobsTableProps {
  jobs: Job[];
  selected: string[];
  onSelect: (ids: string[]) => void;
}

export function JobsTable({ jobs, selected, onSelect }: JobsTableProps) {
  const checkbox = (label: string, ids: string[]) => (
    <input
      type="checkbox"
      aria-label={label}
      checked={ids.every((id) => selected.includes(id))}
      onChange={({ target }) =>
        onSelect(target.checked ? [...new Set([...selected, ...ids])] : selected.filter((id) => !ids.includes(id)))
      }
    />
  );
  const all = checkbox(
    "Select all, to compare",
    jobs.map((job) => job.id),
  );
  return (
    <div className="card flush jobs">
      <Table label="Jobs" head={[all, "Name", "Status", "Progress", "Training loss", "Validation", "Created"]}>
        {jobs.map((job) => (
          <tr key={job.id}>
            <td>{checkbox(`Select ${jobName(job)}`, [job.id])}</td>
            <td className="name">
              <a href={link(`/jobs/${job.id}`)} data-row-link>
                {jobName(job)}
              </a>
              <p className="hint">
                {shortModel(job.model)} · rate {decimal(job.hyperparameters?.learning_rate)} · rank {job.lora?.r}
              </p>
            </td>
            <td>
              <StatusBadge job={job} />
            </td>
            <td className="steps">
              <JobProgress job={job} />
              <p className="hint">
                <Outlook job={job} />
              </p>
            </td>
            <td>
              <span className="loss">
                <Sparkline values={job.loss_sparkline} />
                {loss(job.loss_sparkline.at(-1))}
              </span>
            </td>
            <td>{loss(job.metrics?.valid_loss)}</td>
            <td className="hint">
              <Time at={job.created_at} />
            </td>
          </tr>
        ))}
      </Table>
    </div>
  );
}

function Outlook({ job: { error, queue_position, metrics, estimated_finish } }: { job: Job }) {
  if (error) return <span title={error.message}>{error.findings[0]?.message}</span>;
  if (queue_position) return `Number ${queue_position} in the queue`;
  if (!metrics) return "No steps yet";
  return (
    <>
      {count(metrics.step)} of {count(metrics.total_steps)}
      {estimated_finish && (
        <>
          {" · "}
          <TimeUntil at={estimated_finish} /> left
        </>
      )}
    </>
  );
}
