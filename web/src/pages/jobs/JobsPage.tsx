import { keepPreviousData, useInfiniteQuery } from "@tanstack/react-query";
import { Activity, ChartSpline, FileDown, Plus, SearchX, X } from "lucide-react";
import { api } from "../../api/client";
import { POLL_MS, withSeeds } from "../../api/queries";
import type { Job, Status } from "../../api/types";
import { count } from "../../lib/format";
import { useSettled } from "../../lib/hooks";
import { jobName } from "../../lib/job";
import { link, useRoute } from "../../lib/router";
import { saveCsv, type Cell } from "../../lib/save";
import { flatten, shown, specOf } from "../../lib/spec";
import { IconButton } from "../../ui/Controls";
import { STATUS_NAMES } from "../../ui/JobParts";
import { Page } from "../../ui/Layout";
import { Empty, Loaded } from "../../ui/States";
import { JobsTable } from "./JobsTable";

const lowest = (loss: (job: Job) => number | null | undefined) => (a: Job, b: Job) =>
  (loss(a) ?? Number.MAX_VALUE) - (loss(b) ?? Number.MAX_VALUE);

const ORDERS: Record<string, { name: string; compare: (a: Job, b: Job) => number }> = {
  "": { name: "Newest first", compare: () => 0 },
  name: { name: "By name", compare: (a, b) => jobName(a).localeCompare(jobName(b), undefined, { numeric: true }) },
  loss: { name: "Lowest training loss", compare: lowest((job) => job.loss_sparkline.at(-1)) },
  validation: { name: "Lowest validation loss", compare: lowest((job) => job.metrics?.valid_loss) },
};

function useJobs(search: string, status: Status | undefined) {
  return useInfiniteQuery({
    queryKey: ["jobs", search, status],
    queryFn: ({ pageParam: after }) =>
      withSeeds<{ data: Job[]; has_more: boolean; last_id?: string }>(
        api.GET("/v1/fine_tuning/jobs", {
          params: { query: { limit: 100, after, status, search: search || undefined } },
          parseAs: "text",
        }),
      ),
    initialPageParam: undefined as string | undefined,
    getNextPageParam: (page) => (page.has_more ? page.last_id : undefined),
    select: ({ pages }) => pages.flatMap((page) => page.data),
    placeholderData: keepPreviousData,
    refetchInterval: POLL_MS,
  });
}

function csvRows(jobs: Job[]): Cell[][] {
  const settings = jobs.map((job) => flatten(specOf(job)));
  const paths = [...new Set(settings.flatMap(Object.keys))];
  const cell = (value: unknown) => (typeof value === "number" || value === undefined ? value : shown(value));
  return [
    ["id", "status", "created_at", "step", "train_loss", "valid_loss", ...paths],
    ...jobs.map(({ id, status, created_at, metrics }, index) => [
      ...[
        id,
        status,
        new Date(created_at * 1000).toISOString(),
        metrics?.step,
        metrics?.train_loss,
        metrics?.valid_loss,
      ],
      ...paths.map((path) => cell(settings[index]?.[path])),
    ]),
  ];
}

const NEW_JOB = (
  <a className="button primary" href={link("/new")}>
    <Plus /> New job
  </a>
);

export function JobsPage() {
  const { query, setQuery } = useRoute();
  const [search, status, order] = [query.get("search") ?? "", query.get("status") ?? "", query.get("order") ?? ""];
  const jobs = useJobs(useSettled(search.trim(), 200), (status || undefined) as Status | undefined);
  // In the address, so that it is still there on the way back from comparing.
  const selected = query.get("ticked")?.split(",") ?? [];
  const setSelected = (ids: string[]) => setQuery({ ticked: ids.join(",") });
  const sorted = jobs.data?.toSorted(ORDERS[order]?.compare ?? (() => 0)) ?? [];

  if (jobs.data?.length === 0 && !search && !status && !jobs.isPlaceholderData) {
    return (
      <Page title="Jobs">
        <Empty icon={Activity} title="Tune your first model" action={NEW_JOB}>
          Bring a spreadsheet of questions and the answers you want. Luthier checks it, trains a model on it, and lets
          you talk to the result.
        </Empty>
      </Page>
    );
  }
  const clear = (
    <a className="button" href={link("/")}>
      Clear the filters
    </a>
  );
  return (
    <Page title="Jobs" lead="Tick several to compare them." actions={NEW_JOB}>
      <div className="row filters">
        <input
          type="search"
          aria-label="Search jobs"
          placeholder="Search by name, model, id or metadata"
          value={search}
          onChange={(event) => setQuery({ search: event.target.value })}
        />
        <select aria-label="Status" value={status} onChange={(event) => setQuery({ status: event.target.value })}>
          <option value="">Any status</option>
          {Object.entries(STATUS_NAMES).map(([value, name]) => (
            <option key={value} value={value}>
              {name}
            </option>
          ))}
        </select>
        <select aria-label="Order" value={order} onChange={(event) => setQuery({ order: event.target.value })}>
          {Object.entries(ORDERS).map(([value, { name }]) => (
            <option key={value} value={value}>
              {name}
            </option>
          ))}
        </select>
        <IconButton
          icon={FileDown}
          label="Save this list as CSV"
          onClick={() => saveCsv(csvRows(sorted), "jobs.csv")}
        />
      </div>
      <Loaded query={jobs}>
        {({ length }) =>
          length ? (
            <JobsTable jobs={sorted} selected={selected} onSelect={setSelected} />
          ) : (
            <Empty icon={SearchX} title="No job matches" action={clear}>
              Try other words, or another status.
            </Empty>
          )
        }
      </Loaded>
      {jobs.hasNextPage && (
        <button className="button more" disabled={jobs.isFetchingNextPage} onClick={() => void jobs.fetchNextPage()}>
          {order ? `This order covers the newest ${count(sorted.length)}. Add older jobs` : "Show older jobs"}
        </button>
      )}
      {selected.length > 0 && (
        <div className="row selection">
          <a className="button primary" href={link("/compare", { jobs: selected.join(",") })}>
            <ChartSpline /> Compare {selected.length}
          </a>
          <IconButton icon={X} label="Untick all" onClick={() => setSelected([])} />
        </div>
      )}
    </Page>
  );
}
