/** The compared jobs: what differs between them, and the colour of each. */

import type { Job, StoredFile } from "../../api/types";
import { PALETTE_SIZE } from "../../charts/series";
import { describeSetting, distinctNames } from "../../lib/job";
import { flatten, shown, specOf, type Spec } from "../../lib/spec";

export interface Run {
  job: Job;
  name: string;
  settings: Spec;
  colour: number;
  /** What its colour stands for, if that is a setting. */
  group?: string;
}

export interface Comparison {
  runs: Run[];
  /** The paths of the settings that differ. */
  differing: string[];
  /** One of those, or `EACH_JOB`. */
  colourBy: string;
}

export const EACH_JOB = "job";

export const shortPath = (path: string) => path.replace("hyperparameters.", "");

/** Numbers by size, and all else as text. */
export function ascending(a: unknown, b: unknown): number {
  if (typeof a === "number" && typeof b === "number") return a - b;
  return shown(a).localeCompare(shown(b), undefined, { numeric: true });
}

/** The squared error of guessing each job's loss from the mean of the jobs with its value of the setting. */
function unexplained(runs: Run[], path: string): number {
  const points = runs.flatMap(({ job, settings }) =>
    job.loss_sparkline.slice(-1).map((loss) => ({ value: shown(settings[path]), loss })),
  );
  const mean = (numbers: number[]) => numbers.reduce((sum, number) => sum + number, 0) / (numbers.length || 1);
  const guess = (value: string) => mean(points.filter((point) => point.value === value).map(({ loss }) => loss));
  return mean(points.map(({ value, loss }) => (loss - guess(value)) ** 2));
}

/** With more jobs than colours, and none `chosen`, the colours stand for the setting that best explains the loss. */
export function compare(jobs: Job[], chosen: string | null, files?: StoredFile[]): Comparison {
  const names = distinctNames(jobs);
  const runs = jobs.map((job, colour) => ({ job, colour, name: names[colour] ?? "", settings: flatten(specOf(job)) }));
  const valuesOf = (path: string) => [
    ...new Set(
      runs
        .map(({ settings }) => settings[path])
        .sort(ascending)
        .map(shown),
    ),
  ];
  const paths = new Set(runs.flatMap(({ settings }) => Object.keys(settings)));
  const differing = [...paths].filter((path) => path !== "suffix" && valuesOf(path).length > 1);
  const [telling] = differing
    .filter((path) => runs.length > PALETTE_SIZE && valuesOf(path).length <= PALETTE_SIZE)
    .sort((a, b) => unexplained(runs, a) - unexplained(runs, b));
  const colourBy = [EACH_JOB, ...differing].find((path) => path === chosen) ?? telling ?? EACH_JOB;
  if (colourBy === EACH_JOB) return { runs, differing, colourBy };
  const values = valuesOf(colourBy);
  const grouped = runs.map((run) => {
    const value = run.settings[colourBy];
    return { ...run, colour: values.indexOf(shown(value)), group: describeSetting(value, files) };
  });
  return { runs: grouped, differing, colourBy };
}
