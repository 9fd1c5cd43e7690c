import { useQuery } from "@tanstack/react-query";
import { X } from "lucide-react";
import { filesQuery } from "../../api/queries";
import type { Job } from "../../api/types";
import { Swatch } from "../../charts/Chart";
import { count, loss } from "../../lib/format";
import { describeSetting, distinctNames } from "../../lib/job";
import { link } from "../../lib/router";
import { flatten, shown, specOf } from "../../lib/spec";
import { IconButton } from "../../ui/Controls";
import { StatusBadge } from "../../ui/JobParts";
import { Card, Table } from "../../ui/Layout";

/** A row for each job, since there are usually more jobs than settings that differ. */
export function Differences({ jobs, onRemove }: { jobs: Job[]; onRemove: (id: string) => void }) {
  const files = useQuery(filesQuery).data;
  const names = distinctNames(jobs);
  const settings = jobs.map((job) => flatten(specOf(job)));
  const differing = [...new Set(settings.flatMap(Object.keys))].filter(
    (path) => path !== "suffix" && new Set(settings.map((setting) => shown(setting[path]))).size > 1,
  );
  const lowest = Math.min(...jobs.map((job) => job.metrics?.valid_loss ?? Infinity));
  const head = differing.map((path) => <code key={path}>{path.replace("hyperparameters.", "")}</code>);
  return (
    <Card
      title="What differs"
      hint={differing.length ? "Every other setting is the same." : "The settings are all the same."}
    >
      <Table label="Settings that differ" head={["Job", ...head, "Steps", "Loss", "Validation", "Status", ""]}>
        {jobs.map((job, index) => (
          <tr key={job.id}>
            <td className="name">
              <a href={link(`/jobs/${job.id}`)}>
                <Swatch colour={index} /> {names[index]}
              </a>
            </td>
            {differing.map((path) => {
              const text = describeSetting(settings[index]?.[path], files);
              return (
                <td key={path} className="differs" title={text}>
                  {text}
                </td>
              );
            })}
            <td>{count(job.metrics?.step)}</td>
            <td>{loss(job.loss_sparkline.at(-1))}</td>
            <td>
              {loss(job.metrics?.valid_loss)}{" "}
              {job.metrics?.valid_loss === lowest && <span className="tag">lowest</span>}
            </td>
            <td>
              <StatusBadge job={job} />
            </td>
            <td className="actions">
              <IconButton icon={X} label={`Remove ${names[index]}`} onClick={() => onRemove(job.id)} />
            </td>
          </tr>
        ))}
      </Table>
    </Card>
  );
}
