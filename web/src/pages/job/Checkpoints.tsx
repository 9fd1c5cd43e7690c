import { Download, MessagesSquare } from "lucide-react";
import type { Checkpoint, Job } from "../../api/types";
import { count, loss } from "../../lib/format";
import { link } from "../../lib/router";
import { Card, Table } from "../../ui/Layout";

export function Checkpoints({ job, checkpoints }: { job: Job; checkpoints: Checkpoint[] }) {
  return (
    <Card title="Checkpoints" hint="The model as it was saved along the way.">
      {checkpoints.length ? (
        <Table label="List of checkpoints" head={["Step", "Loss", "Validation", ""]}>
          {checkpoints.map(({ id, step_number, metrics, best, result, download_url }) => (
            <tr key={id}>
              <td>
                {count(step_number)} {result && <span className="tag">result</span>}{" "}
                {best && <span className="tag">best</span>}
              </td>
              <td>{loss(metrics.train_loss)}</td>
              <td>{loss(metrics.valid_loss)}</td>
              <td className="actions">
                <a
                  className="button icon"
                  title={`Chat with step ${step_number}`}
                  href={link("/playground", { job: job.id, checkpoint: id })}
                >
                  <MessagesSquare />
                </a>
                <a className="button icon" title={`Adapter of step ${step_number}`} href={download_url}>
                  <Download />
                </a>
              </td>
            </tr>
          ))}
        </Table>
      ) : (
        <p className="waiting">None has been saved.</p>
      )}
    </Card>
  );
}
