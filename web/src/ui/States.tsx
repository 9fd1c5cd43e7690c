import type { UseQueryResult } from "@tanstack/react-query";
import type { LucideIcon } from "lucide-react";
import type { ReactNode } from "react";
import { ApiError } from "../api/client";
import { Findings } from "./Findings";

export function Empty(props: { icon: LucideIcon; title: string; children: ReactNode; action?: ReactNode }) {
  return (
    <div className="empty">
      <span className="rosette">
        <props.icon />
      </span>
      <h2>{props.title}</h2>
      <p>{props.children}</p>
      {props.action}
    </div>
  );
}

export function Loading({ lines = 4 }: { lines?: number }) {
  return (
    <div className="skeleton" role="status" aria-label="Loading">
      {Array.from({ length: lines }, (_, line) => (
        <span key={line} />
      ))}
    </div>
  );
}

export function Problem({ error, retry }: { error: Error | null; retry?: () => unknown }) {
  if (!error) return null;
  const findings =
    error instanceof ApiError
      ? error.findings
      : [{ code: "failed", severity: "error" as const, message: error.message, remedy: "" }];
  const again = retry && (
    <button type="button" className="button small" onClick={() => void retry()}>
      Try again
    </button>
  );
  return (
    <div role="alert">
      <Findings findings={findings} actions={() => again} />
    </div>
  );
}

interface LoadedProps<T> {
  query: Pick<UseQueryResult<T>, "data" | "error"> & { refetch: () => unknown };
  children: (data: T) => ReactNode;
}

/** Keeps showing what was loaded when a later refresh fails. */
export function Loaded<T>({ query, children }: LoadedProps<T>) {
  if (query.data !== undefined) return children(query.data);
  return query.error ? <Problem error={query.error} retry={query.refetch} /> : <Loading />;
}
