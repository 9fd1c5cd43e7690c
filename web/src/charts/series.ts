import { bytes, compact, decimal, percent } from "../lib/format";

/** Null where a step has no value. */
export type Values = (number | null)[];

export interface Metric {
  title: string;
  format: (value: number | null | undefined) => string;
  /** Whether it varies enough from step to step to be worth smoothing. */
  noisy?: boolean;
}

export const METRICS = {
  train_loss: { title: "Training loss", format: decimal, noisy: true },
  valid_loss: { title: "Validation loss", format: decimal },
  train_mean_token_accuracy: { title: "Token accuracy", format: percent, noisy: true },
  valid_mean_token_accuracy: { title: "Validation token accuracy", format: percent },
  valid_exact_match: { title: "Validation answers exactly right", format: percent },
  reward_accuracy: { title: "Preference accuracy", format: percent, noisy: true },
  valid_reward_accuracy: { title: "Validation preference accuracy", format: percent },
  reward_margin: { title: "Reward margin", format: decimal, noisy: true },
  reward_chosen: { title: "Reward of chosen answers", format: decimal, noisy: true },
  reward_rejected: { title: "Reward of rejected answers", format: decimal, noisy: true },
  learning_rate: { title: "Learning rate", format: decimal },
  grad_norm: { title: "Gradient norm", format: decimal, noisy: true },
  tokens_per_second: { title: "Tokens a second", format: compact, noisy: true },
  memory_bytes: { title: "Memory", format: bytes },
} satisfies Record<string, Metric>;

export type MetricName = keyof typeof METRICS;

export interface Line {
  label: string;
  metric: Metric;
  /** An index into the palette. */
  colour: number;
  /** What the colour stands for, where lines share it. */
  group?: string;
  x: number[];
  y: Values;
}

export const PALETTE_SIZE = 8;
const GOLDEN_ANGLE = 137.5;

/** Past the palette, each hue falls in the widest gap between those before it. */
export function colourOf(index: number): string {
  if (index < PALETTE_SIZE) return `var(--series-${index})`;
  const hue = (index * GOLDEN_ANGLE) % 360;
  return `light-dark(oklch(0.58 0.14 ${hue}), oklch(0.78 0.12 ${hue}))`;
}

export const hasValues = (values: Values | undefined): values is Values => !!values?.some((value) => value !== null);

/** An exponential moving average, divided by the weight gathered so far so that it does not start from zero. */
export function smooth(values: Values, weight: number): Values {
  const smoothed = values.slice();
  for (let index = 0, sum = 0, gathered = 0; index < values.length; index++) {
    const value = values[index];
    if (value == null) continue;
    sum = sum * weight + value;
    gathered = gathered * weight + 1;
    smoothed[index] = sum / gathered;
  }
  return smoothed;
}

/** The slider's 0 to 1 spans windows from one point to a tenth of the run, so it feels alike at any length. */
export function smoothingWeight(strength: number, points: number): number {
  return 1 - 1 / Math.max(points / 10, 10) ** strength;
}
