import { EventSourceParserStream } from "eventsource-parser/stream";
import createClient from "openapi-fetch";
import { literal } from "../lib/spec";
import type { paths } from "./schema";
import { apiKey, keyRefused, reachable } from "./session";
import type { ErrorBody, Finding } from "./types";

/** Where the API is, with no slash at the end. */
export const SERVICE = new URL(".", location.href).href.slice(0, -1);

/** `status` is 0 where no reply came. */
export class ApiError extends Error {
  readonly findings: Finding[];

  constructor(
    readonly status: number,
    body?: unknown,
  ) {
    const detail = (body as Partial<ErrorBody> | null | undefined)?.error;
    super(detail?.message ?? (status ? `The service answered with status ${status}` : "The service cannot be reached"));
    const remedy = "Check that Luthier is running, and try again.";
    this.findings = detail?.findings ?? [{ code: "no_answer", severity: "error", message: this.message, remedy }];
  }

  get code() {
    return this.findings[0]?.code;
  }

  /** A pool that is empty or full answers 503 too, but the service is up. */
  get isOutage() {
    const isSilent = this.code === "no_answer" && (this.status === 0 || this.status >= 502);
    return isSilent || this.code === "database_unavailable";
  }
}

/** Keeps the session in step with a reply, and gives the error that the reply is. */
export function refusal(status: number, body?: unknown): ApiError {
  const error = new ApiError(status, body);
  reachable.set(!error.isOutage);
  if (status === 401) {
    keyRefused.set(true);
    apiKey.set(null);
  }
  return error;
}

/** A header cannot hold anything but ASCII, and neither can a key. */
export const authorization = () => `Bearer ${apiKey.get()?.replace(/[^!-~]/g, "?")}`;

export async function send(request: Request): Promise<Response> {
  request.headers.set("Authorization", authorization());
  const response = await fetch(request).catch((error: unknown) => {
    throw request.signal.aborted ? error : refusal(0);
  });
  if (!response.ok) throw refusal(response.status, await response.json().catch(() => null));
  reachable.set(true);
  return response;
}

/** Every call throws an `ApiError` unless it succeeds. */
export const api = createClient<paths>({ baseUrl: SERVICE, fetch: send, bodySerializer: (body) => literal(body) });

export async function body<T>(call: Promise<{ data?: T }>): Promise<NonNullable<T>> {
  return (await call).data as NonNullable<T>;
}

/** The data of each server-sent event. `EventSource` could not send the key. */
export async function* events(call: Promise<{ response: Response }>): AsyncGenerator<string> {
  const stream = (await call).response.body;
  const reader = stream?.pipeThrough(new TextDecoderStream()).pipeThrough(new EventSourceParserStream()).getReader();
  for (let next = await reader?.read(); next?.value; next = await reader?.read()) yield next.value.data;
}
