import { useQuery } from "@tanstack/react-query";
import { Cpu } from "lucide-react";
import { api, body } from "../api/client";
import { jobQuery, POLL_MS } from "../api/queries";
import type { WorkerDevice } from "../api/types";
import { bytes } from "../lib/format";
import { jobName } from "../lib/job";
import { link } from "../lib/router";
import { JobProgress } from "../ui/JobParts";
import { Card, Page, Table } from "../ui/Layout";
import { Empty, Loaded } from "../ui/States";
import { Time } from "../ui/Time";

export function WorkersPage() {
  const workers = useQuery({
    queryKey: ["workers"],
    queryFn: async () => (await body(api.GET("/v1/workers"))).data,
    refetchInterval: POLL_MS,
  });
  return (
    <Page title="Workers" lead="The machines that train. Each device takes one job at a time.">
      <Loaded query={workers}>
        {(workers) =>
          workers.length ? (
            workers.map(({ id, name, devices, created_at, last_seen_at }) => (
              <Card
                key={id}
                title={name}
                hint={
                  <>
                    Joined <Time at={created_at} />, last seen <Time at={last_seen_at} />
                  </>
                }
              >
                <Table label={`Devices of ${name}`} head={["Device", "Memory", "Status", "Job"]}>
                  {devices.map((device) => (
                    <Device key={device.device} device={device} />
                  ))}
                </Table>
              </Card>
            ))
          ) : (
            <Empty icon={Cpu} title="No worker is running">
              Jobs wait until one joins. Run <code>luthier worker</code> on a machine that reaches the service’s
              database and storage.
            </Empty>
          )
        }
      </Loaded>
    </Page>
  );
}

function Device({ device: { name, device, memory_bytes, busy, job_id } }: { device: WorkerDevice }) {
  const job = useQuery({ ...jobQuery(job_id ?? ""), enabled: !!job_id }).data;
  return (
    <tr>
      <td className="name">
        <strong>{name}</strong>
        <p className="hint">{device}</p>
      </td>
      <td>{bytes(memory_bytes)}</td>
      <td>
        <span className={busy ? "badge running" : "badge"}>{busy ? "Training" : "Idle"}</span>
      </td>
      <td className="steps">
        {job ? (
          <>
            <a href={link(`/jobs/${job.id}`)}>{jobName(job)}</a>
            <JobProgress job={job} />
          </>
        ) : (
          <span className="hint">{busy && !job_id ? "Another project’s" : "–"}</span>
        )}
      </td>
    </tr>
  );
}
