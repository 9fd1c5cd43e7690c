import { useQueries, useQuery } from "@tanstack/react-query";
import { ChartSpline } from "lucide-react";
import { useState } from "react";
import { filesQuery, jobQuery, recentJobsQuery } from "../../api/queries";
import type { Job } from "../../api/types";
import { distinctNames, isActive } from "../../lib/job";
import { useRoute } from "../../lib/router";
import { Page } from "../../ui/Layout";
import { Empty, Loading, Problem } from "../../ui/States";
import { Differences } from "./Differences";
import { Overlay } from "./Overlay";
import { compare, type Comparison } from "./runs";

const refetchInterval = ({ state }: { state: { data?: Job } }) => !!state.data && isActive(state.data) && 5000;

export function ComparePage() {
  const { query, setQuery } = useRoute();
  const ids = [...new Set(query.get("jobs")?.split(",").filter(Boolean))];
  const setIds = (ids: string[]) => setQuery({ jobs: ids.join(",") });
  const queries = useQueries({ queries: ids.map((id) => ({ ...jobQuery(id), refetchInterval })) });
  const jobs = queries.flatMap(({ data }) => data ?? []);
  const comparison = compare(jobs, query.get("colour"), useQuery(filesQuery).data);
  const others = useQuery(recentJobsQuery).data?.filter(({ id }) => !ids.includes(id)) ?? [];
  const names = distinctNames(others);
  const add = (
    <select aria-label="Add a job" value="" onChange={({ target }) => setIds([...ids, target.value])}>
      <option value="">Add a job</option>
      {others.map(({ id }, index) => (
        <option key={id} value={id}>
          {names[index]}
        </option>
      ))}
    </select>
  );
  return (
    <Page title="Compare" actions={add}>
      <Problem error={queries.find(({ error, data }) => error && !data)?.error ?? null} />
      {!ids.length && (
        <Empty icon={ChartSpline} title="Nothing to compare yet">
          Add jobs here, or tick them in the list of jobs.
        </Empty>
      )}
      {jobs.length ? (
        <Compared comparison={comparison} onRemove={(removed) => setIds(ids.filter((id) => id !== removed))} />
      ) : (
        queries.some(({ isPending }) => isPending) && <Loading />
      )}
    </Page>
  );
}

/** Holds what is pointed at, so that pointing does not compare the jobs again. */
function Compared({ comparison, onRemove }: { comparison: Comparison; onRemove: (id: string) => void }) {
  const [pointed, setPointed] = useState<string>();
  return (
    <>
      <Overlay comparison={comparison} pointed={pointed} />
      <Differences comparison={comparison} onPoint={setPointed} onRemove={onRemove} />
    </>
  );
}
