import { useState } from "react";
import type { JobEvent } from "../../api/types";
import { count } from "../../lib/format";
import { Toggle } from "../../ui/Controls";
import { Prose } from "../../ui/Findings";
import { Card } from "../../ui/Layout";
import { Time } from "../../ui/Time";

const AT_FIRST = 100;

export function EventLog({ messages }: { messages: JobEvent[] }) {
  const [onlyProblems, setOnlyProblems] = useState(false);
  const [limit, setLimit] = useState(AT_FIRST);
  const events = messages.filter((event) => !onlyProblems || event.level !== "info").reverse();
  return (
    <Card
      title="Events"
      hint="Newest first."
      actions={<Toggle label="Only problems" checked={onlyProblems} onChange={setOnlyProblems} />}
    >
      <ol className="log" tabIndex={0} aria-label="Event log">
        {events.slice(0, limit).map((event) => (
          <li key={event.id} className={event.level}>
            <Time at={event.created_at} clock />
            <p className="verbatim">
              {event.level !== "info" && <strong>{event.level === "warn" ? "Warning: " : "Error: "}</strong>}
              <Prose text={event.message} />
            </p>
          </li>
        ))}
      </ol>
      {onlyProblems && !events.length && <p className="waiting">No warnings and no errors.</p>}
      {events.length > limit && (
        <button className="button more" onClick={() => setLimit(Infinity)}>
          Show all {count(events.length)}
        </button>
      )}
    </Card>
  );
}
