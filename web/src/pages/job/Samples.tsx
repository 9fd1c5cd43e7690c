import { useState } from "react";
import { numberIn } from "../../api/history";
import type { JobEvent } from "../../api/types";
import { count } from "../../lib/format";
import { get } from "../../lib/spec";
import { Card } from "../../ui/Layout";

type Sample = { prompt: string; answer: string };

/** The answers at each step that has some, in order. A step that was taken again has its later answers. */
function rounds(messages: JobEvent[]): [number, Sample[]][] {
  const found = messages.flatMap((message): [number, Sample[]][] => {
    const samples = get(message.data, "samples");
    return Array.isArray(samples) ? [[numberIn(message, "step") ?? 0, samples as Sample[]]] : [];
  });
  return [...new Map(found)].sort(([a], [b]) => a - b);
}

export function Samples({ messages }: { messages: JobEvent[] }) {
  const [chosen, setChosen] = useState<number>();
  const [first, ...later] = rounds(messages);
  if (!first) return null;
  const [firstStep, before] = first;
  const [step, after] = later.find(([step]) => step === chosen) ?? later.at(-1) ?? [];
  const picker = later.length > 1 && (
    <select aria-label="Answers after" value={step} onChange={(event) => setChosen(Number(event.target.value))}>
      {later.map(([step]) => (
        <option key={step} value={step}>
          After step {count(step)}
        </option>
      ))}
    </select>
  );
  return (
    <Card title="Sample answers" actions={picker}>
      {before.map(({ prompt, answer }, index) => (
        <div key={index} className="sample">
          <h3 className="verbatim">{prompt}</h3>
          <div className="answer">
            <span className="eyebrow">{firstStep ? `After step ${count(firstStep)}` : "Before training"}</span>
            <p className="verbatim">{answer}</p>
          </div>
          <div className="answer tuned">
            <span className="eyebrow">{after ? `After step ${count(step)}` : "After training"}</span>
            <p className="verbatim">{after?.[index]?.answer ?? <span className="hint">No answer yet.</span>}</p>
          </div>
        </div>
      ))}
    </Card>
  );
}
