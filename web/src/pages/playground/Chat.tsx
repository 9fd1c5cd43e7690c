import { ArrowUp, Eraser, Square } from "lucide-react";
import { useEffect, useRef, useState, type KeyboardEvent } from "react";
import type { Checkpoint, Job } from "../../api/types";
import { count, shortModel } from "../../lib/format";
import { jobName } from "../../lib/job";
import { IconButton } from "../../ui/Controls";
import { Problem } from "../../ui/States";
import { useConversation, type Answer, type Sampling } from "./conversation";

const SIDES = ["Base model", "Tuned model"];

interface ChatProps {
  job: Job;
  checkpoint: Checkpoint;
  sampling: Sampling;
  suggestions: string[];
}

export function Chat({ job, checkpoint, sampling, suggestions }: ChatProps) {
  const { turns, busy, ask, stop, clear } = useConversation([`${job.id}:base`, checkpoint.id], sampling);
  const [text, setText] = useState("");
  const send = () => {
    if (busy || !text.trim()) return;
    ask(text);
    setText("");
  };
  const press = (event: KeyboardEvent) => {
    if (event.key !== "Enter" || event.shiftKey || event.nativeEvent.isComposing) return;
    event.preventDefault();
    send();
  };
  // The transcript is laid out from its end, so it follows an answer unless the reader has scrolled up.
  const transcript = useRef<HTMLDivElement>(null);
  useEffect(() => void transcript.current?.scrollTo(0, 0), [turns.length]);
  return (
    <section className="card chat" aria-label="Conversation">
      <div className="sides">
        <p>
          <span className="eyebrow">{SIDES[0]}</span> {shortModel(job.model)}
        </p>
        <p className="tuned">
          <span className="eyebrow">{SIDES[1]}</span> {jobName(job)}, step {count(checkpoint.step_number)}
        </p>
      </div>
      <div className="transcript" ref={transcript} role="log" aria-label="Messages" aria-busy={busy} tabIndex={0}>
        <div>
          {!turns.length && (
            <div className="waiting">
              <strong>Ask something like what it was trained on</strong>
              {suggestions.map((question) => (
                <button key={question} className="button suggestion" onClick={() => ask(question)}>
                  <span>{question}</span>
                </button>
              ))}
            </div>
          )}
          {turns.map(({ question, models, answers }, turn) => (
            <div key={turn} className="sample">
              <h2 className="verbatim">{question}</h2>
              {answers.map((answer, side) => (
                <Reply key={side} side={side} answer={answer} outdated={side > 0 && models[side] !== checkpoint.id} />
              ))}
            </div>
          ))}
        </div>
      </div>
      <div className="composer">
        <textarea
          aria-label="Message"
          placeholder="Ask both models"
          rows={1}
          value={text}
          onChange={({ target }) => setText(target.value)}
          onKeyDown={press}
        />
        <IconButton icon={Eraser} label="Start again" disabled={busy || !turns.length} onClick={clear} />
        <IconButton
          icon={busy ? Square : ArrowUp}
          label={busy ? "Stop" : "Send"}
          className="button icon primary"
          onClick={busy ? stop : send}
        />
      </div>
    </section>
  );
}

function Reply({
  side,
  answer: { text, state, error },
  outdated,
}: {
  side: number;
  answer: Answer;
  outdated: boolean;
}) {
  return (
    <div className={side ? "answer tuned" : "answer"} role="group" aria-label={SIDES[side]}>
      <span className="eyebrow">{SIDES[side]}</span>
      <p className={state === "writing" ? "verbatim writing" : "verbatim"}>{text}</p>
      {state === "writing" && !text && <p className="hint">The first answer waits for the model to load.</p>}
      {state === "cut" && <p className="hint">Cut off at the length limit.</p>}
      {state === "done" && !text && !error && <p className="hint">No answer.</p>}
      {outdated && <p className="hint">From another checkpoint than the one now chosen.</p>}
      <Problem error={error ?? null} />
    </div>
  );
}
