/** The settings that the form offers, by their paths in the spec. */

import { parse } from "yaml";
import { isTree, shown } from "../../lib/spec";

export interface Setting {
  label: string;
  hint: string;
  /** A list of choices starts with the default. By default, a number. */
  kind?: "text" | "template" | "names" | "lines" | "mapping" | (string | boolean)[];
  /** What an empty field means, until the check has resolved it. */
  unset?: string;
}

export const BASIC: Record<string, Setting> = {
  suffix: { label: "Name", hint: "To tell this job from others.", kind: "text", unset: "Optional" },
  "hyperparameters.n_epochs": { label: "Epochs", hint: "How many times the model reads every row.", unset: "3" },
  "evaluation.sample_prompts": {
    label: "Sample questions",
    hint: "One a line. They are answered before and after training, so you can see the change.",
    kind: "lines",
  },
};

export const ADVANCED: Record<string, Record<string, Setting>> = {
  Training: {
    "method.type": { label: "Method", hint: "dpo learns from better and worse answers.", kind: ["supervised", "dpo"] },
    "hyperparameters.learning_rate": { label: "Learning rate", hint: "The peak rate." },
    "hyperparameters.batch_size": { label: "Batch size", hint: "Rows in a step." },
    "hyperparameters.max_steps": { label: "Steps", hint: "Wins over epochs." },
    "hyperparameters.lr_scheduler": {
      label: "Schedule",
      hint: "The rate after warm-up.",
      kind: ["cosine", "linear", "constant"],
    },
    "hyperparameters.warmup_ratio": { label: "Warm-up share", hint: "Of the steps, from 0 to 1." },
    "hyperparameters.warmup_steps": { label: "Warm-up steps", hint: "Wins over the share." },
    "hyperparameters.optimizer": { label: "Optimizer", hint: "8 bits save memory.", kind: ["adamw", "adamw_8bit"] },
    "hyperparameters.weight_decay": { label: "Weight decay", hint: "Decoupled from the gradient." },
    "hyperparameters.max_grad_norm": { label: "Gradient clipping", hint: "0 turns it off." },
    "hyperparameters.beta": { label: "DPO beta", hint: "Higher stays closer to the start." },
    seed: { label: "Seed", hint: "Fixes every random choice." },
  },
  Adapter: {
    "lora.r": { label: "Rank", hint: "Higher can learn more." },
    "lora.alpha": { label: "Alpha", hint: "The output is scaled by alpha / rank." },
    "lora.dropout": { label: "Dropout", hint: "From 0 to 0.99." },
    "lora.target_modules": { label: "Target modules", hint: "Such as q_proj, v_proj.", kind: "names" },
    "lora.use_rslora": { label: "Rank-stabilized", hint: "Scales by alpha / √rank.", kind: [false, true] },
    precision: {
      label: "Precision",
      hint: "auto is the fastest safe one.",
      kind: ["auto", "f32", "bf16", "f16", "fp8"],
    },
    quantization: { label: "Quantization", hint: "nf4 is QLoRA: the least memory.", kind: ["none", "int8", "nf4"] },
    init_adapter: { label: "Start from adapter", hint: "A checkpoint’s id.", kind: "text" },
    resume_from: { label: "Resume from", hint: "A checkpoint, with its optimizer.", kind: "text" },
  },
  Data: {
    "hyperparameters.max_seq_len": { label: "Longest row", hint: "In tokens." },
    "data.overlong": {
      label: "Longer rows",
      hint: "What happens to them.",
      kind: ["auto", "reject", "drop", "truncate", "split"],
    },
    "data.invalid_rows": { label: "Faulty rows", hint: "What happens to them.", kind: ["reject", "skip"] },
    "data.train_on": { label: "Train on", hint: "Which tokens carry loss.", kind: ["responses", "all"] },
    "data.shuffle": { label: "Shuffle", hint: "A new order in each epoch.", kind: [true, false] },
    "data.concatenate": { label: "Concatenate", hint: "Joins plain text into blocks.", kind: [false, true] },
    "data.columns": {
      label: "Column templates",
      hint: 'Such as {prompt: "{{ a }}", completion: "{{ b }}"}.',
      kind: "mapping",
    },
    "data.chat_template": {
      label: "Chat template",
      hint: "plain, chatml, none, or Jinja source.",
      kind: "template",
      unset: "The model’s own",
    },
    "data.chat_template_kwargs": {
      label: "Template variables",
      hint: "Such as {enable_thinking: false}.",
      kind: "mapping",
    },
  },
  "Evaluation and checkpoints": {
    "evaluation.holdout": { label: "Holdout", hint: "The share of rows to validate on." },
    "evaluation.every_steps": { label: "Evaluate every", hint: "In steps.", unset: "Each epoch" },
    "evaluation.early_stopping_patience": {
      label: "Stop early after",
      hint: "Evaluations with no gain.",
      unset: "Never",
    },
    "evaluation.sample_max_tokens": { label: "Sample length", hint: "In tokens." },
    "checkpoint.every_steps": { label: "Checkpoint every", hint: "In steps.", unset: "By time" },
    "checkpoint.keep": { label: "Checkpoints kept", hint: "Besides the best and each epoch’s." },
    priority: { label: "Priority", hint: "Higher starts sooner." },
    metadata: { label: "Metadata", hint: "Such as {team: support}.", kind: "mapping" },
  },
};

export const SETTINGS = new Map([BASIC, ...Object.values(ADVANCED)].flatMap((group) => Object.entries(group)));

/** A question of several lines is shown on one, with this for its line ends. */
const LINE_END = "⏎";

export function parseMapping(text: string) {
  try {
    const value: unknown = parse(text, { logLevel: "error" });
    return isTree(value) ? value : undefined;
  } catch {
    return undefined;
  }
}

/** Text that is not what the setting takes is sent as it is, and the server says what is wrong with it. */
export function fromText(text: string, { kind }: Setting): unknown {
  if (kind === "lines") return text.split("\n").flatMap((line) => (line.trim() ? line.replaceAll(LINE_END, "\n") : []));
  if (!text.trim()) return undefined;
  if (Array.isArray(kind)) return kind.slice(1).find((choice) => String(choice) === text);
  if (kind === "names") return text.split(/[\s,]+/).filter(Boolean);
  if (kind === "mapping") return parseMapping(text) ?? text;
  if (kind) return kind === "text" ? text.trim() : text;
  if (/^\d{16,}$/.test(text)) return BigInt(text);
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

export function toText(value: unknown, { kind }: Setting): string {
  if (value == null) return "";
  if (!Array.isArray(value)) return shown(value);
  return kind === "lines" ? value.map((line) => shown(line).replaceAll("\n", LINE_END)).join("\n") : value.join(", ");
}
