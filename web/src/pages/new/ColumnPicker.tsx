import type { FirstRows } from "../../api/types";
import { assign, constantOf, constantTemplate, roleOf, ROLES, type Role } from "../../lib/columns";
import { getText } from "../../lib/spec";
import { Field } from "../../ui/Controls";
import { Table } from "../../ui/Layout";
import type { Draft } from "./draft";

const SYSTEM = "data.columns.system";

export function ColumnPicker({ draft: { spec, change }, rows: { columns, rows } }: { draft: Draft; rows: FirstRows }) {
  const roles = columns.map((name) => roleOf(name, spec));
  const instruction = constantOf(getText(spec, SYSTEM));
  const head = columns.map((name, index) => (
    <label key={index}>
      <span>{name}</span>
      <select
        aria-label={`Use of the column ${name}`}
        className={roles[index] && "set"}
        value={roles[index] ?? ""}
        onChange={({ target }) => change(assign(name, (target.value || undefined) as Role | undefined, columns, spec))}
      >
        <option value="">Not used</option>
        {Object.entries(ROLES).map(([role, text]) => (
          <option key={role} value={role}>
            {text}
          </option>
        ))}
      </select>
    </label>
  ));
  return (
    <div className="stack tight picker">
      <h3>Which column is the question, and which the answer?</h3>
      <Table label="The file’s first rows" head={head}>
        {rows.slice(0, 3).map((row, line) => (
          <tr key={line}>
            {row.map((cell, index) => (
              <td key={index} className={roles[index] ? undefined : "hint"}>
                <p>{cell}</p>
              </td>
            ))}
          </tr>
        ))}
      </Table>
      {roles.includes("prompt") && instruction !== undefined && (
        <Field label="An instruction for every row" hint="Optional. Give the tuned model the same one when you use it.">
          {(control) => (
            <input
              {...control}
              placeholder="Such as: Name the topic of the customer’s message."
              value={instruction}
              onChange={({ target }) => change({ [SYSTEM]: constantTemplate(target.value) || undefined })}
            />
          )}
        </Field>
      )}
    </div>
  );
}
