import { useEffect, useRef, useState } from "react";
import { api, ApiError, events } from "../../api/client";
import type { ChatChunk, ErrorBody } from "../../api/types";

export interface Sampling {
  instruction: string;
  temperature: number;
  maxTokens: number;
}

export interface Answer {
  text: string;
  state: "writing" | "done" | "cut";
  error?: Error;
}

export interface Turn {
  question: string;
  /** The models that were asked. */
  models: string[];
  /** One for each model. */
  answers: Answer[];
}

/** Each model sees its own earlier answers, and none of the other's. */
function messagesFor(side: number, turns: Turn[], question: string, instruction: string) {
  const earlier = turns.flatMap(({ question, answers }) => {
    const content = answers[side]?.text;
    return content
      ? [
          { role: "user", content: question },
          { role: "assistant", content },
        ]
      : [];
  });
  return [
    ...(instruction ? [{ role: "system", content: instruction }] : []),
    ...earlier,
    { role: "user", content: question },
  ];
}

/** One conversation, held with several models at once. */
export function useConversation(models: string[], sampling: Sampling) {
  const [turns, setTurns] = useState<Turn[]>([]);
  const request = useRef<AbortController>(null);
  const stop = () => request.current?.abort();
  useEffect(() => stop, []);

  async function answer(model: string, side: number, question: string, signal: AbortSignal) {
    const show = (answer: Answer) =>
      setTurns((now) =>
        now.map((turn, at) => (at === turns.length ? { ...turn, answers: turn.answers.with(side, answer) } : turn)),
      );
    const { instruction, temperature, maxTokens } = sampling;
    const messages = messagesFor(side, turns, question, instruction);
    const body = { model, messages, temperature, max_completion_tokens: maxTokens, stream: true };
    let text = "";
    try {
      for await (const data of events(api.POST("/v1/chat/completions", { body, signal, parseAs: "stream" }))) {
        const chunk = JSON.parse(data) as ChatChunk | ErrorBody;
        if ("error" in chunk) throw new ApiError(500, chunk);
        const choice = chunk.choices[0];
        text += choice?.delta.content ?? "";
        if (choice?.finish_reason) return show({ text, state: choice.finish_reason === "length" ? "cut" : "done" });
        show({ text, state: "writing" });
      }
      throw new ApiError(0);
    } catch (error) {
      show({ text, state: "done", error: signal.aborted ? undefined : (error as Error) });
    }
  }

  function ask(question: string) {
    request.current = new AbortController();
    setTurns([...turns, { question, models, answers: models.map(() => ({ text: "", state: "writing" })) }]);
    for (const [side, model] of models.entries()) void answer(model, side, question, request.current.signal);
  }

  const busy = !!turns.at(-1)?.answers.some(({ state }) => state === "writing");
  return { turns, busy, ask, stop, clear: () => setTurns([]) };
}
