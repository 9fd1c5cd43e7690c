import { QueryClient, queryOptions, useMutation } from "@tanstack/react-query";
import { isActive } from "../lib/job";
import { api, ApiError, body } from "./client";
import { apiKey, reachable } from "./session";
import type { Job } from "./types";

export const POLL_MS = 2000;
/** The most that a page of a list holds. */
export const EVERYTHING = { limit: 10_000 };

export const cache = new QueryClient({
  defaultOptions: {
    // The service may be on this machine, so being offline says nothing.
    queries: { networkMode: "always", retry: false },
    mutations: { networkMode: "always" },
  },
});

apiKey.subscribe(forgetOtherKey());
reachable.subscribe(() => reachable.get() && void cache.refetchQueries({ type: "active", predicate: metOutage }));

function metOutage(query: { state: { error: Error | null; fetchStatus: string } }) {
  const { error, fetchStatus } = query.state;
  return error instanceof ApiError && error.isOutage && fetchStatus === "idle";
}

/** What one key loaded must not show under another. */
function forgetOtherKey() {
  let owner = apiKey.get();
  return () => {
    if (owner !== apiKey.get()) cache.clear();
    owner = apiKey.get();
  };
}

/** Marks a query whose answer no change on the server outdates. */
export const SETTLED = { staleTime: "static" } as const;

/** A request that changes something, after which what the page shows is loaded again. */
export function useChange<Input = void, Output = unknown>(change: (input: Input) => Promise<Output>) {
  return useMutation({ mutationFn: change, onSuccess: () => void cache.invalidateQueries() });
}

export const byId = (id: string) => ({ params: { path: { id } } });

/** A seed has 64 bits, of which a JavaScript number would keep 53. */
function keepSeed(name: string, value: unknown, context?: { source?: string }) {
  const overflows = name === "seed" && typeof value === "number" && !Number.isSafeInteger(value);
  return overflows && context?.source && /^\d+$/.test(context.source) ? BigInt(context.source) : value;
}

/** Reads a reply that holds jobs, and that was asked for as text. */
export async function withSeeds<T>(call: Promise<{ data?: string }>): Promise<T> {
  return JSON.parse(await body(call), keepSeed) as T;
}

export const jobQuery = (id: string) =>
  queryOptions({
    queryKey: ["job", id, "detail"],
    queryFn: () => withSeeds<Job>(api.GET("/v1/fine_tuning/jobs/{id}", { ...byId(id), parseAs: "text" })),
    refetchInterval: ({ state }) => (state.data && isActive(state.data) ? POLL_MS / 2 : 5 * POLL_MS),
  });

export const checkpointsQuery = (id: string) =>
  queryOptions({
    queryKey: ["job", id, "checkpoints"],
    queryFn: async () =>
      (await body(api.GET("/v1/fine_tuning/jobs/{id}/checkpoints", { params: { path: { id }, query: EVERYTHING } })))
        .data,
  });

export const recentJobsQuery = queryOptions({
  queryKey: ["recent jobs"],
  queryFn: async () => (await body(api.GET("/v1/fine_tuning/jobs", { params: { query: { limit: 200 } } }))).data,
});

export const filesQuery = queryOptions({
  queryKey: ["files"],
  queryFn: async () => (await body(api.GET("/v1/files"))).data,
});

export const meQuery = queryOptions({ queryKey: ["me"], queryFn: () => body(api.GET("/v1/me")) });
