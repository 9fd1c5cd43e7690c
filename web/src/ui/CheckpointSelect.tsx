import type { Checkpoint } from "../api/types";
import { count } from "../lib/format";
import { Field } from "./Controls";

export function CheckpointSelect(props: { checkpoints: Checkpoint[]; value: string; onChange: (id: string) => void }) {
  return (
    <Field label="Checkpoint">
      {(control) => (
        <select {...control} value={props.value} onChange={(event) => props.onChange(event.target.value)}>
          {props.checkpoints.map(({ id, step_number, result, best }) => (
            <option key={id} value={id}>
              Step {count(step_number)}
              {result && " · result"}
              {best && " · best"}
            </option>
          ))}
        </select>
      )}
    </Field>
  );
}
