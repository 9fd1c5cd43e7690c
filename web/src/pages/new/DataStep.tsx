import { useQuery } from "@tanstack/react-query";
import { FileText, X } from "lucide-react";
import { useState } from "react";
import { filesQuery } from "../../api/queries";
import type { Finding, FirstRows } from "../../api/types";
import { bytes } from "../../lib/format";
import { get, getText } from "../../lib/spec";
import { Field, IconButton } from "../../ui/Controls";
import { DropZone } from "../../ui/DropZone";
import { Card } from "../../ui/Layout";
import { ColumnPicker } from "./ColumnPicker";
import type { Draft } from "./draft";

const COLUMN_FINDINGS = ["unknown_columns", "unused_column", "missing_column"];

export function DataStep({ draft, rows, findings }: { draft: Draft; rows?: FirstRows; findings: Finding[] }) {
  const [picking, setPicking] = useState(false);
  const needsColumns = !!get(draft.spec, "data.columns") || findings.some(({ code }) => COLUMN_FINDINGS.includes(code));
  if (needsColumns && !picking) setPicking(true);
  const choose = (file?: string) => {
    draft.change({ training_file: file, "data.columns": undefined });
    setPicking(false);
  };
  const hint =
    "A table with a column of questions and a column of answers, whatever their names. Chats and plain text work too.";
  return (
    <Card title={<Step number={1} name="Examples" />} hint={hint}>
      <Source label="Training file" value={getText(draft.spec, "training_file")} onChange={choose} />
      {rows && picking && <ColumnPicker draft={draft} rows={rows} />}
      {rows && !picking && (
        <button type="button" className="link" onClick={() => setPicking(true)}>
          Choose the columns yourself
        </button>
      )}
    </Card>
  );
}

export function Step({ number, name }: { number: number; name: string }) {
  return (
    <>
      <span className="step">{number}</span> {name}
    </>
  );
}

/** A new upload, an earlier one, or an address that the service can read. */
export function Source({
  label,
  value,
  onChange,
}: {
  label: string;
  value: string;
  onChange: (value?: string) => void;
}) {
  const uploads = useQuery(filesQuery).data ?? [];
  const [address, setAddress] = useState("");
  if (value) {
    const file = uploads.find(({ id }) => id === value);
    return (
      <div className="chosen">
        <FileText />
        <strong>{file?.filename ?? value}</strong>
        <span className="hint">{file && bytes(file.bytes)}</span>
        <IconButton icon={X} label={`Remove the ${label.toLowerCase()}`} onClick={() => onChange(undefined)} />
      </div>
    );
  }
  const takeAddress = () => address.trim() && onChange(address.trim());
  return (
    <>
      <DropZone label={label} onUploaded={({ id }) => onChange(id)} />
      <div className="fields">
        {uploads.length > 0 && (
          <Field label="Or an earlier upload">
            {(control) => (
              <select {...control} value="" onChange={(event) => onChange(event.target.value)}>
                <option value="">Choose a file</option>
                {uploads.map(({ id, filename, bytes: size }) => (
                  <option key={id} value={id}>
                    {filename} ({bytes(size)})
                  </option>
                ))}
              </select>
            )}
          </Field>
        )}
        <Field label="Or an address">
          {(control) => (
            <input
              {...control}
              placeholder="hf://datasets/OWNER/NAME"
              value={address}
              onChange={(event) => setAddress(event.target.value)}
              onBlur={takeAddress}
              onKeyDown={(event) => event.key === "Enter" && takeAddress()}
            />
          )}
        </Field>
      </div>
    </>
  );
}
