/** A job's metrics and messages: loaded in bulk, then kept up to date from its event stream. */

import { useEffect, useRef, useState } from "react";
import { METRICS, type Values } from "../charts/series";
import { useVisible } from "../lib/hooks";
import { get } from "../lib/spec";
import { api, ApiError, body, events } from "./client";
import { cache, EVERYTHING, POLL_MS } from "./queries";
import type { JobEvent, MetricColumns } from "./types";

export interface Curves {
  steps: number[];
  /** Each as long as `steps`. */
  columns: Record<string, Values | undefined>;
}

export interface History {
  curves: Curves;
  /** Oldest first. */
  messages: JobEvent[];
  lastEventId: string;
}

const CHARTED = Object.keys(METRICS);

/** Steps can come far faster than charts are worth drawing, and a long run costs more to draw. */
const drawInterval = ({ curves }: History) => Math.max(250, curves.steps.length / 50);

export async function loadCurves(id: string, fields: string[]) {
  const params = { path: { id }, query: { fields: fields.join(",") } };
  const reply = await body(api.GET("/v1/fine_tuning/jobs/{id}/metrics", { params }));
  const { step, last_event_id, ...rest } = reply as MetricColumns;
  const columns = Object.fromEntries(Object.entries(rest).filter(([, column]) => Array.isArray(column)));
  return { curves: { steps: step, columns } as Curves, lastEventId: last_event_id };
}

async function load(id: string): Promise<History> {
  const loaded = await loadCurves(id, CHARTED);
  // After the metrics, so that no message falls between this list and the stream.
  const params = { path: { id }, query: { ...EVERYTHING, type: "message" as const } };
  const page = await body(api.GET("/v1/fine_tuning/jobs/{id}/events", { params }));
  return { ...loaded, messages: page.data.toReversed() };
}

/** The number at `name` in an event's data. */
export function numberIn(event: JobEvent, name: string): number | undefined {
  const value = get(event.data, name);
  return typeof value === "number" ? value : undefined;
}

function extend(history: History, arrivals: JobEvent[]): History {
  const steps = [...history.curves.steps];
  const columns = new Map(Object.entries(history.curves.columns).map(([name, values = []]) => [name, [...values]]));
  const messages = new Map(history.messages.map((message) => [message.id, message]));
  /** A job that resumes from a checkpoint takes the steps after it again. */
  const keepUpTo = (step: number) => {
    steps.length = steps.findLastIndex((kept) => kept <= step) + 1;
    for (const values of columns.values()) values.length = steps.length;
  };
  for (const event of arrivals) {
    if (event.type === "message") {
      messages.set(event.id, event);
      keepUpTo(numberIn(event, "finished_steps") ?? Infinity);
      continue;
    }
    for (const name of CHARTED) {
      if (!columns.has(name) && numberIn(event, name) !== undefined)
        columns.set(name, Array<null>(steps.length).fill(null));
    }
    steps.push(numberIn(event, "step") ?? 0);
    for (const [name, values] of columns) values.push(numberIn(event, name) ?? null);
  }
  const lastEventId = arrivals.at(-1)?.id ?? history.lastEventId;
  return { curves: { steps, columns: Object.fromEntries(columns) }, messages: [...messages.values()], lastEventId };
}

/** Reads the stream until it ends or breaks, and reports the history as it grows. */
async function follow(id: string, history: History, report: (history: History) => void, signal: AbortSignal) {
  const arrivals: JobEvent[] = [];
  const flush = () => {
    if (!arrivals.length || signal.aborted) return;
    if (arrivals.some((event) => event.type === "message")) void cache.invalidateQueries({ queryKey: ["job", id] });
    history = extend(history, arrivals.splice(0));
    report(history);
  };
  const tick = () => {
    flush();
    timer = setTimeout(tick, drawInterval(history));
  };
  let timer = setTimeout(tick, drawInterval(history));
  try {
    const params = { path: { id }, header: { "Last-Event-ID": history.lastEventId } };
    const stream = api.GET("/v1/fine_tuning/jobs/{id}/events/stream", { params, signal, parseAs: "stream" });
    for await (const data of events(stream)) arrivals.push(JSON.parse(data) as JobEvent);
  } finally {
    clearTimeout(timer);
    flush();
  }
}

/**
 * A stream ends with its job, so `ended` says whether to connect again. A hidden tab lets go of its stream, as a
 * browser has only six connections to a server.
 */
export function useHistory(id: string, ended: boolean) {
  const [state, setState] = useState<{ data: History | undefined; error: Error | null }>({
    data: undefined,
    error: null,
  });
  const [attempt, setAttempt] = useState(0);
  // A promise, so that connecting again does not repeat a load that is underway.
  const latest = useRef<Promise<History>>(undefined);
  const visible = useVisible();

  useEffect(() => {
    if (!visible) return;
    const controller = new AbortController();
    const { signal } = controller;
    const report = (data: History) => {
      latest.current = Promise.resolve(data);
      setState({ data, error: null });
    };
    const connect = async () => {
      latest.current ??= load(id).catch((error: unknown) => {
        latest.current = undefined;
        throw error;
      });
      const history = await latest.current;
      if (signal.aborted) return;
      report(history);
      await follow(id, history, report, signal);
    };
    const again = () => setTimeout(() => signal.aborted || setAttempt(attempt + 1), POLL_MS);
    connect().then(
      () => ended || again(),
      (error: Error) => {
        if (signal.aborted) return;
        setState(({ data }) => ({ data, error }));
        if (!(error instanceof ApiError) || error.isOutage) again();
      },
    );
    return () => controller.abort();
  }, [id, ended, visible, attempt]);

  return { ...state, refetch: () => setAttempt(attempt + 1) };
}
