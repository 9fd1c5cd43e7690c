import { useQuery } from "@tanstack/react-query";
import { useId, useState } from "react";
import { recentJobsQuery } from "../../api/queries";
import { getText } from "../../lib/spec";
import { Field } from "../../ui/Controls";
import { Card } from "../../ui/Layout";
import { Step } from "./DataStep";
import type { Draft } from "./draft";

export const DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";

/** Chat models that anyone may download, smallest first. */
const SUGGESTED = [
  { id: DEFAULT_MODEL, name: "SmolLM2 135M", about: "The quickest first try. No GPU needed." },
  {
    id: "HuggingFaceTB/SmolLM2-360M-Instruct",
    name: "SmolLM2 360M",
    about: "Writes better, and still trains without a GPU.",
  },
  { id: "Qwen/Qwen3-0.6B", name: "Qwen3 0.6B", about: "Knows many languages. Best with a GPU." },
  { id: "microsoft/Phi-3-mini-4k-instruct", name: "Phi-3 mini 3.8B", about: "The most capable here. Needs a GPU." },
];

export function ModelStep({ draft: { spec, change } }: { draft: Draft }) {
  const id = useId();
  const model = getText(spec, "model");
  const isSuggested = (model: string) => SUGGESTED.some(({ id }) => id === model);
  const [typed, setTyped] = useState(isSuggested(model) ? "" : model);
  const used = new Set(useQuery(recentJobsQuery).data?.map((job) => job.model));
  const choose = (model: string, text: string) => {
    setTyped(text);
    change({ model });
  };
  return (
    <Card
      title={<Step number={2} name="Model" />}
      hint="The model to start from. Larger ones answer better and train more slowly."
    >
      <div className="choices" role="radiogroup" aria-label="Suggested models">
        {SUGGESTED.map((suggested) => (
          <label key={suggested.id}>
            <input type="radio" name={id} checked={model === suggested.id} onChange={() => choose(suggested.id, "")} />
            <strong>{suggested.name}</strong>
            <span className="hint">{suggested.about}</span>
          </label>
        ))}
      </div>
      <Field label="Another model" hint="Its name on the Hugging Face Hub, or a folder on the workers.">
        {(control) => (
          <input
            {...control}
            list={`${id}used`}
            placeholder="OWNER/NAME"
            spellCheck={false}
            value={typed}
            onChange={({ target }) => choose(target.value.trim() || DEFAULT_MODEL, target.value)}
          />
        )}
      </Field>
      <datalist id={`${id}used`}>
        {[...used].map((model) => (
          <option key={model} value={model} />
        ))}
      </datalist>
    </Card>
  );
}
