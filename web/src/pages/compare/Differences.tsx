import { useQuery } from "@tanstack/react-query";
import { ArrowDown, ArrowUp, X } from "lucide-react";
import type { ReactNode } from "react";
import { filesQuery } from "../../api/queries";
import { Swatch } from "../../charts/Legend";
import { count, loss, plural } from "../../lib/format";
import { describeSetting } from "../../lib/job";
import { link, useRoute } from "../../lib/router";
import { IconButton } from "../../ui/Controls";
import { StatusBadge } from "../../ui/JobParts";
import { Card, Table } from "../../ui/Layout";
import { ascending, shortPath, type Comparison, type Run } from "./runs";

interface DifferencesProps {
  comparison: Comparison;
  onPoint: (name?: string) => void;
  onRemove: (id: string) => void;
}

function sortKey({ job, name, settings }: Run, column: string): unknown {
  const { step, valid_loss } = job.metrics ?? {};
  return { ...settings, name, step, loss: job.loss_sparkline.at(-1), valid_loss }[column];
}

/** The address names the column, after a minus sign for largest first. Jobs without a value come last either way. */
function useOrder(runs: Run[]) {
  const { query, setQuery } = useRoute();
  const order = query.get("order") ?? "";
  const [column, Arrow, sign] = order.startsWith("-") ? [order.slice(1), ArrowDown, -1] : [order, ArrowUp, 1];
  const sorted = runs.toSorted((...pair) => {
    const [a, b] = pair.map((run) => sortKey(run, column));
    return Number(a == null) - Number(b == null) || sign * ascending(a, b);
  });
  const heading = (name: string, title: ReactNode) => (
    <button
      className="sort"
      aria-pressed={name === column}
      onClick={() => setQuery({ order: order === name ? `-${name}` : name })}
    >
      {title} {name === column && <Arrow />}
    </button>
  );
  return { sorted, heading };
}

/** A row for each job, since there are usually more jobs than settings that differ. */
export function Differences({ comparison: { runs, differing }, onPoint, onRemove }: DifferencesProps) {
  const files = useQuery(filesQuery).data;
  const { sorted, heading } = useOrder(runs);
  const lowest = Math.min(...runs.map(({ job }) => job.metrics?.valid_loss ?? Infinity));
  const head = [
    heading("name", "Job"),
    ...differing.map((path) => heading(path, <code>{shortPath(path)}</code>)),
    heading("step", "Steps"),
    heading("loss", "Loss"),
    heading("valid_loss", "Validation"),
    "Status",
    "",
  ];
  const sameness = differing.length ? "Every other setting is the same." : "The settings are all the same.";
  return (
    <Card title="What differs" hint={`${plural(runs.length, "job")}. ${sameness} Click a heading to sort.`}>
      <Table label="Settings that differ" head={head}>
        {sorted.map(({ job, name, settings, colour }) => (
          <tr
            key={job.id}
            className="pointable"
            onPointerEnter={() => onPoint(name)}
            onPointerLeave={() => onPoint()}
            onFocus={() => onPoint(name)}
            onBlur={() => onPoint()}
          >
            <td className="name">
              <a href={link(`/jobs/${job.id}`)} data-row-link>
                <Swatch colour={colour} /> {name}
              </a>
            </td>
            {differing.map((path) => {
              const text = describeSetting(settings[path], files);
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
              <IconButton icon={X} label={`Remove ${name}`} onClick={() => onRemove(job.id)} />
            </td>
          </tr>
        ))}
      </Table>
    </Card>
  );
}
