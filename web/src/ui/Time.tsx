import { duration } from "../lib/format";
import { useNow } from "../lib/hooks";

const DAY = 24 * 3600;
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

function age(at: number, now: number): string {
  const seconds = now - at;
  if (seconds < 60) return "just now";
  if (seconds < 3600) return relative.format(-Math.floor(seconds / 60), "minute");
  if (seconds < DAY) return relative.format(-Math.floor(seconds / 3600), "hour");
  if (seconds < 7 * DAY) return relative.format(-Math.floor(seconds / DAY), "day");
  return new Date(at * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });
}

/** `at` is in Unix seconds. */
export function Time({ at, clock = false }: { at: number; clock?: boolean }) {
  const date = new Date(at * 1000);
  return (
    <time dateTime={date.toISOString()} title={date.toLocaleString()}>
      {clock ? date.toLocaleTimeString(undefined, { hour12: false }) : <Age at={at} />}
    </time>
  );
}

function Age({ at }: { at: number }) {
  return age(at, useNow());
}

export function TimeUntil({ at }: { at: number }) {
  return duration(at - useNow());
}
