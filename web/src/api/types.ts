import type { components } from "./schema";

type Schemas = components["schemas"];

export type ApiKey = Schemas["ApiKey"];
export type ChatChunk = Schemas["ChatChunk"];
export type Checkpoint = Schemas["Checkpoint"];
export type DataSummary = Schemas["DataSummary"];
export type ErrorBody = Schemas["ErrorBody"];
export type Export = Schemas["Export"];
export type ExportFormat = Schemas["ExportFormat"];
export type Finding = Schemas["Finding"];
export type FirstRows = Schemas["FirstRows"];
export type Job = Schemas["Job"];
export type JobEvent = Schemas["Event"];
export type JobSpec = Schemas["JobSpec"];
export type MetricColumns = Schemas["MetricColumns"];
export type Preview = Schemas["Preview"];
export type Project = Schemas["Project"];
export type Status = Schemas["Status"];
export type StoredFile = Schemas["File"];
export type WorkerDevice = Schemas["WorkerDevice"];
