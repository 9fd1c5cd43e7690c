import type { Checkpoint, Job, StoredFile } from "../api/types";
import { shortModel } from "./format";
import { shown } from "./spec";

export const hasEnded = (job: Job) => ["succeeded", "failed", "cancelled"].includes(job.status);

/** Whether the job will change with nobody asking it to. */
export const isActive = (job: Job) => !hasEnded(job) && job.status !== "paused";

export const jobName = (job: Job) => job.suffix ?? `${shortModel(job.model)} ${job.id.slice(-4)}`;

/** Names that tell jobs apart even where their suffixes are the same. */
export function distinctNames(jobs: Job[]): string[] {
  const names = jobs.map(jobName);
  const isShared = (name: string) => names.indexOf(name) !== names.lastIndexOf(name);
  return jobs.map((job) => (isShared(jobName(job)) ? `${jobName(job)} ${job.id.slice(-4)}` : jobName(job)));
}

/** A setting's value, with an upload's name beside its id. */
export function describeSetting(value: unknown, files: StoredFile[] = []): string {
  const file = files.find(({ id }) => id === value);
  return file ? `${file.filename} (${file.id})` : shown(value);
}

/** What "the job's model" means: its result, or until it has one, its newest checkpoint. */
export const defaultCheckpoint = (checkpoints: Checkpoint[]) =>
  checkpoints.find(({ result }) => result) ?? checkpoints[0];
