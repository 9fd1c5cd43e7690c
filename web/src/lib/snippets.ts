/** A job as text to paste elsewhere. Each language's own quoting keeps the user's text from becoming code. */

import { stringify } from "yaml";
import { literal, PYTHON_WORDS, type Spec } from "./spec";

export const shellWord = (text: string) => `'${text.replaceAll("'", `'\\''`)}'`;

/** Quotes what an older YAML parser would misread, such as `no`. */
const yaml = (spec: Spec) => stringify(spec, { compat: "yaml-1.1", lineWidth: 0, blockQuote: false });

export function curl(method: string, url: string, options: string[]): string {
  const verb = method === "GET" ? "" : `-X ${method} `;
  return [`curl ${verb}${shellWord(url)}`, ...options].join(" \\\n  ");
}

export const CURL_KEY = '-H "Authorization: Bearer $LUTHIER_API_KEY"';
export const curlBody = (body: unknown) => [
  "-H 'Content-Type: application/json'",
  `-d ${shellWord(literal(body, ""))}`,
];

export const pythonClient = (service: string) => `import os

from openai import OpenAI

client = OpenAI(base_url=${literal(`${service}/v1`)}, api_key=os.environ["LUTHIER_API_KEY"])`;

function python(spec: Spec, service: string): string {
  const { model, training_file, ...rest } = spec;
  const fields = { model, training_file, ...(Object.keys(rest).length ? { extra_body: rest } : {}) };
  return [
    pythonClient(service),
    "job = client.fine_tuning.jobs.create(",
    ...Object.entries(fields).map(([name, value]) => `    ${name}=${literal(value, "    ", PYTHON_WORDS)},`),
    ")",
    "print(job.id)",
    "",
  ].join("\n");
}

export function snippets(spec: Spec, service: string) {
  return {
    YAML: yaml(spec),
    curl: curl("POST", `${service}/v1/fine_tuning/jobs`, [CURL_KEY, ...curlBody(spec)]),
    Python: python(spec, service),
  };
}
