import { useQuery } from "@tanstack/react-query";
import { Hourglass } from "lucide-react";
import { useHistory } from "../../api/history";
import { checkpointsQuery, jobQuery } from "../../api/queries";
import type { Job } from "../../api/types";
import { hasEnded, jobName } from "../../lib/job";
import { Findings, Prose } from "../../ui/Findings";
import { StatusBadge } from "../../ui/JobParts";
import { Page } from "../../ui/Layout";
import { Loaded } from "../../ui/States";
import { Time } from "../../ui/Time";
import { Actions, CloneLink } from "./Actions";
import { Checkpoints } from "./Checkpoints";
import { Curves } from "./Curves";
import { EventLog } from "./EventLog";
import { Samples } from "./Samples";
import { Settings } from "./Settings";
import { Summary } from "./Summary";

const NO_CHECKPOINTS: never[] = [];

export function JobPage({ id }: { id: string }) {
  const query = useQuery(jobQuery(id));
  const checkpoints = useQuery(checkpointsQuery(id)).data ?? NO_CHECKPOINTS;
  const job = query.data;
  const history = useHistory(id, !!job && hasEnded(job));
  if (!job) {
    return (
      <Page title="Job">
        <Loaded query={query}>{() => null}</Loaded>
      </Page>
    );
  }
  return (
    <Page
      title={jobName(job)}
      badge={
        <span role="status">
          <StatusBadge job={job} />
        </span>
      }
      lead={
        <>
          {job.model} · created <Time at={job.created_at} />
        </>
      }
      actions={<Actions job={job} checkpoints={checkpoints} />}
    >
      <Notices job={job} />
      {job.metrics && <Summary job={job} checkpoints={checkpoints} curves={history.data?.curves} />}
      <Loaded query={history}>
        {({ curves, messages }) => (
          <>
            <Curves job={job} curves={curves} messages={messages} checkpoints={checkpoints}>
              <Samples messages={messages} />
            </Curves>
            <div className="columns">
              <Checkpoints job={job} checkpoints={checkpoints} />
              <EventLog messages={messages} />
            </div>
          </>
        )}
      </Loaded>
      <Settings job={job} />
    </Page>
  );
}

/** Why the job failed, or why it waits. */
function Notices({ job }: { job: Job }) {
  if (job.error) {
    const first = job.error.findings[0];
    const clone = <CloneLink job={job} text="Change the settings and try again" className="button small" />;
    return <Findings findings={job.error.findings} actions={(finding) => finding === first && clone} />;
  }
  if (!job.waiting_for) return null;
  return (
    <div className="notice">
      <Hourglass />
      <div>
        {job.queue_position && <p className="cause">Number {job.queue_position} in the queue</p>}
        <p>
          <Prose text={job.waiting_for} />
        </p>
      </div>
    </div>
  );
}
