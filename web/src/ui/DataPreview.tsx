import { ChevronLeft, ChevronRight } from "lucide-react";
import { useState } from "react";
import type { DataSummary } from "../api/types";
import { count, percent, plural } from "../lib/format";
import { IconButton } from "./Controls";

/** Rows as the model reads them, and how long they are. */
export function DataPreview({ data }: { data: DataSummary }) {
  const [turns, setTurns] = useState(0);
  const sample = data.samples.at(turns % data.samples.length);
  const tallest = Math.max(...data.histogram.map((bucket) => bucket.sequences));
  const shortest = data.histogram[0]?.from;
  return (
    <>
      {sample && (
        <div className="stack tight">
          <div className="row apart">
            <div>
              <h3>What the model reads{sample.side && `: the ${sample.side} answer`}</h3>
              <p className="hint">
                It learns to write the <mark>highlighted</mark> text, {percent(data.trained_tokens / data.tokens)} of
                all tokens.
              </p>
            </div>
            <span className="row joined">
              <IconButton icon={ChevronLeft} label="Previous example" onClick={() => setTurns(turns - 1)} />
              <IconButton icon={ChevronRight} label="Next example" onClick={() => setTurns(turns + 1)} />
            </span>
          </div>
          <pre className="tokens" tabIndex={0} role="group" aria-label="Example row">
            {sample.spans.map(({ text, trained }, index) => (trained ? <mark key={index}>{text}</mark> : text))}
          </pre>
        </div>
      )}
      <div className="stack tight">
        <h3>Lengths</h3>
        <div className="histogram" role="img" aria-label={`Lengths from ${shortest} to ${data.longest} tokens`}>
          {data.histogram.map(({ from, to, sequences }) => (
            <span key={from} title={`${count(from)} to ${count(to)} tokens: ${plural(sequences, "sequence")}`}>
              {sequences > 0 && <i style={{ height: `${(sequences / tallest) * 100}%` }} />}
            </span>
          ))}
        </div>
        <p className="row apart hint">
          <span>{count(shortest)}</span>
          <span>tokens in a row; the longest has {count(data.longest)}</span>
          <span>{count(data.histogram.at(-1)?.to)}</span>
        </p>
      </div>
    </>
  );
}
