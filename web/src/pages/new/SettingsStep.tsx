import { useState, type ChangeEvent } from "react";
import { get, getText } from "../../lib/spec";
import { Field } from "../../ui/Controls";
import { Card } from "../../ui/Layout";
import { Source, Step } from "./DataStep";
import type { Draft } from "./draft";
import { ADVANCED, BASIC, fromText, toText, type Setting } from "./settings";

export function SettingsStep({ draft }: { draft: Draft }) {
  const fields = (settings: Record<string, Setting>) => (
    <div className="fields">
      {Object.entries(settings).map(([path, setting]) => (
        <SettingField key={path} draft={draft} path={path} setting={setting} />
      ))}
    </div>
  );
  return (
    <Card title={<Step number={3} name="Settings" />} hint="The defaults suit most jobs.">
      {fields(BASIC)}
      <details>
        <summary>Advanced settings</summary>
        {Object.entries(ADVANCED).map(([group, settings]) => (
          <fieldset key={group}>
            <legend className="eyebrow">{group}</legend>
            {fields(settings)}
          </fieldset>
        ))}
        <fieldset className="stack">
          <legend className="eyebrow">Validation file</legend>
          <Source
            label="Validation file"
            value={getText(draft.spec, "validation_file")}
            onChange={(file) =>
              draft.change({ validation_file: file, ...(file && { "evaluation.holdout": undefined }) })
            }
          />
        </fieldset>
      </details>
    </Card>
  );
}

function SettingField({ draft, path, setting }: { draft: Draft; path: string; setting: Setting }) {
  // While the field has the focus it shows what was typed, so that "0." can become "0.5".
  const [typed, setTyped] = useState<string>();
  const { kind, label, hint } = setting;
  const value = toText(get(draft.spec, path), setting);
  const change = (text: string) => draft.change({ [path]: fromText(text, setting) });
  const textProps = {
    value: typed ?? value,
    placeholder: setting.unset ?? toText(get(draft.resolved, path), setting),
    spellCheck: false,
    onBlur: () => setTyped(undefined),
    onChange: ({ target }: ChangeEvent<HTMLInputElement | HTMLTextAreaElement>) => {
      setTyped(target.value);
      change(target.value);
    },
  };
  return (
    <Field label={label} hint={hint}>
      {(control) =>
        Array.isArray(kind) ? (
          <select {...control} value={value || String(kind[0])} onChange={({ target }) => change(target.value)}>
            {kind.map((choice) => (
              <option key={String(choice)} value={String(choice)}>
                {typeof choice === "string" ? choice : choice ? "yes" : "no"}
              </option>
            ))}
          </select>
        ) : kind === "lines" || kind === "template" || kind === "mapping" ? (
          <textarea {...control} {...textProps} rows={kind === "lines" ? 3 : 1} />
        ) : (
          <input {...control} {...textProps} />
        )
      }
    </Field>
  );
}
