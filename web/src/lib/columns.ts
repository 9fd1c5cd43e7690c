/** Between "this column is the question" and the Jinja templates of `data.columns`. */

import type { FirstRows } from "../api/types";
import { get, getText, type Spec } from "./spec";

export const ROLES = {
  prompt: "Question",
  completion: "Answer",
  system: "Instruction",
  text: "Plain text",
  chosen: "Better answer",
  rejected: "Worse answer",
};

export type Role = keyof typeof ROLES;

/** The server's name for a column: "Customer Message" is `customer_message`. */
function key(name: string): string {
  return (name.match(/[\p{Alphabetic}\p{N}]+/gu) ?? []).join("_").toLowerCase();
}

/** The two ways in which a template reads a column. The first takes any name, unless a column hides `row`. */
const spellings = (name: string) => [`{{ row[${JSON.stringify(name.trim())}] }}`, `{{ ${key(name)} }}`];

export function roleOf(column: string, spec: unknown): Role | undefined {
  const reads = (role: Role) => spellings(column).some((read) => getText(spec, `data.columns.${role}`).includes(read));
  return (Object.keys(ROLES) as Role[]).find(reads);
}

/** The changes to `spec` that give `column` its role. Columns with one role are joined by a blank line. */
export function assign(column: string, role: Role | undefined, columns: string[], spec: Spec): Spec {
  const roleAfter = (name: string) => (name === column ? role : roleOf(name, spec));
  const spelling = Number(columns.some((name) => key(name) === "row"));
  const template = (part: Role) =>
    columns.flatMap((name) => (roleAfter(name) === part ? spellings(name)[spelling] : [])).join("\n\n") || undefined;
  const touched = [roleOf(column, spec), role].filter((part) => part !== undefined);
  const changes = Object.fromEntries(touched.map((part) => [`data.columns.${part}`, template(part)]));
  if (!touched.includes("chosen")) return changes;
  return { ...changes, "method.type": template("chosen") && "dpo" };
}

/** What a mapping that has been begun still needs. */
export function missingRole(spec: Spec): Role | undefined {
  const has = (role: Role) => !!get(spec, `data.columns.${role}`);
  if (!get(spec, "data.columns") || has("text")) return undefined;
  const needed: Role[] = has("chosen") || has("rejected") ? ["prompt", "chosen", "rejected"] : ["prompt", "completion"];
  return needed.find((role) => !has(role));
}

/** A template that gives `text` for every row, even if the text looks like Jinja. */
export const constantTemplate = (text: string) => (/\{[{%#]/.test(text) ? `{{ ${JSON.stringify(text)} }}` : text);

/** The reverse, or nothing if the template reads the row. */
export function constantOf(template: string): string | undefined {
  if (!/\{[{%#]/.test(template)) return template;
  const quoted = /^\{\{ ("(?:[^"\\\n]|\\["\\ntr])*") \}\}$/.exec(template)?.[1];
  return quoted && (JSON.parse(quoted) as string);
}

const KNOWN_COLUMNS = {
  prompt: ["prompt", "question", "query", "problem", "user", "instruction", "input"],
  system: ["system"],
};
/** Longer cells may have been cut, and make poor samples anyway. */
const LONGEST_EXAMPLE = 1000;

function fromMessages(cell: string | undefined, role: string): string {
  try {
    return getText(
      (JSON.parse(cell ?? "[]") as unknown[]).find((message) => get(message, "role") === role),
      "content",
    );
  } catch {
    return "";
  }
}

/** The first rows' questions and their instruction, where those are plain to see. */
export function examples(table: FirstRows | null | undefined, spec: unknown) {
  const { columns = [], rows = [] } = table ?? {};
  const read = (row: string[], role: "prompt" | "system") => {
    const cells = (wanted: (name: string) => boolean) => row.filter((cell, at) => cell && wanted(columns[at] ?? ""));
    if (get(spec, "data.columns")) {
      return (
        constantOf(getText(spec, `data.columns.${role}`)) ?? cells((name) => roleOf(name, spec) === role).join("\n\n")
      );
    }
    const direct = cells((name) => KNOWN_COLUMNS[role].includes(key(name))).join("\n\n");
    const messages = direct.startsWith("[{") ? direct : cells((name) => key(name) === "messages")[0];
    return messages ? fromMessages(messages, role === "prompt" ? "user" : role) : direct;
  };
  const questions = rows.map((row) => read(row, "prompt")).filter((text) => text && text.length <= LONGEST_EXAMPLE);
  return { questions: [...new Set(questions)].slice(0, 3), instruction: rows[0] ? read(rows[0], "system") : "" };
}
