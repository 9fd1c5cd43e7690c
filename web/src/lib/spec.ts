/** A job spec as a plain tree, read and changed by dotted paths such as `lora.r`. */

import type { JobSpec } from "../api/types";

export type Spec = Record<string, unknown>;

export function isTree(value: unknown): value is Spec {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

export function get(spec: unknown, path: string): unknown {
  return path.split(".").reduce((value, name) => (isTree(value) ? value[name] : undefined), spec);
}

export function getText(spec: unknown, path: string): string {
  const value = get(spec, path);
  return typeof value === "string" ? value : "";
}

/** `undefined` removes the setting, and the sections that it leaves empty. */
export function set(spec: Spec, path: string, value: unknown): Spec {
  const [name = "", ...rest] = path.split(".");
  const section = rest.length ? set(isTree(spec[name]) ? spec[name] : {}, rest.join("."), value) : undefined;
  const changed = { ...spec, [name]: section ?? value };
  if (section ? !Object.keys(section).length : value === undefined) delete changed[name];
  return changed;
}

export function setAll(spec: Spec, changes: Spec): Spec {
  return Object.entries(changes).reduce((changed, [path, value]) => set(changed, path, value), spec);
}

/** Mappings whose keys are the user's, and so may hold dots. */
const OPAQUE = ["metadata", "data.chat_template_kwargs", "data.columns"];

/** Every setting by its path. */
export function flatten(spec: Spec, prefix = ""): Spec {
  const entries = Object.entries(spec).flatMap(([name, value]) => {
    const path = prefix + name;
    return isTree(value) && !OPAQUE.includes(path) ? Object.entries(flatten(value, `${path}.`)) : [[path, value]];
  });
  return Object.fromEntries(entries) as Spec;
}

/** Being a record, this fails to compile when the spec gains a field. */
const FIELDS: Record<keyof JobSpec, 0> = {
  model: 0,
  training_file: 0,
  validation_file: 0,
  suffix: 0,
  seed: 0,
  priority: 0,
  method: 0,
  hyperparameters: 0,
  lora: 0,
  init_adapter: 0,
  resume_from: 0,
  precision: 0,
  quantization: 0,
  data: 0,
  evaluation: 0,
  checkpoint: 0,
  metadata: 0,
};

/** The settings of a job, without those that are unset, and without OpenAI's second spelling of them. */
export function specOf(job: JobSpec): Spec {
  const fields = Object.fromEntries(Object.keys(FIELDS).map((name) => [name, get(job, name)]));
  const settings = Object.entries(flatten({ ...fields, method: { type: job.method?.type } }))
    .map(([path, value]) => [path, path === "data.columns" && isTree(value) ? withoutNulls(value) : value] as const)
    .filter(([path, value]) => !path.endsWith(".learning_rate_multiplier") && !isEmpty(value));
  return setAll({}, Object.fromEntries(settings));
}

const withoutNulls = (tree: Spec) => Object.fromEntries(Object.entries(tree).filter(([, value]) => value !== null));
const isEmpty = (value: unknown) => value == null || (typeof value === "object" && !Object.keys(value).length);

const JSON_WORDS = { true: "true", false: "false", null: "null" };
export const PYTHON_WORDS = { true: "True", false: "False", null: "None" };

/** JSON, or a Python literal. Unlike `JSON.stringify`, it writes a 64-bit seed. Without `indent`, it is one line. */
export function literal(value: unknown, indent?: string, keywords = JSON_WORDS): string {
  if (typeof value === "bigint") return String(value);
  if (value == null) return keywords.null;
  if (typeof value === "boolean") return value ? keywords.true : keywords.false;
  if (typeof value !== "object") return JSON.stringify(value);
  const inner = indent === undefined ? undefined : `${indent}    `;
  const write = (item: unknown) => literal(item, inner, keywords);
  const items = Array.isArray(value)
    ? value.map(write)
    : Object.entries(value).map(([name, item]) => `${JSON.stringify(name)}: ${write(item)}`);
  const body = inner && items.length ? `\n${inner}${items.join(`,\n${inner}`)}\n${indent}` : items.join(", ");
  return Array.isArray(value) ? `[${body}]` : `{${body}}`;
}

/** A setting's value, for people. */
export function shown(value: unknown): string {
  return typeof value === "string" ? value : value == null ? "–" : literal(value);
}
