/** As much of OpenAPI as the service's own description uses. */

export interface Schema {
  $ref?: string;
  type?: string | string[];
  description?: string;
  enum?: string[];
  items?: Schema;
  properties?: Record<string, Schema>;
  required?: string[];
  allOf?: Schema[];
  oneOf?: Schema[];
}

export type Content = Record<string, { schema?: Schema }>;

export interface Operation {
  summary?: string;
  description?: string;
  tags?: string[];
  security?: unknown[];
  parameters?: { name: string; in: string; required?: boolean; description?: string; schema?: Schema }[];
  requestBody?: { content: Content };
  responses: Record<string, { content?: Content }>;
}

export interface Description {
  paths: Record<string, Record<string, Operation>>;
  components: { schemas: Record<string, Schema> };
}

/** Follows references, joins `allOf`, and takes the alternative that is not null. */
export function resolve(schema: Schema, api: Description): Schema {
  const { $ref, allOf, oneOf, ...own } = schema;
  const alternatives = oneOf?.filter(({ type }) => type !== "null");
  const target = $ref
    ? api.components.schemas[$ref.split("/").at(-1) ?? ""]
    : alternatives?.length === 1 && alternatives[0];
  if (target) return { ...resolve(target, api), ...own };
  if (!allOf) return schema;
  const parts = allOf.map((part) => resolve(part, api));
  const properties = Object.fromEntries(parts.flatMap((part) => Object.entries(part.properties ?? {})));
  return { ...own, type: "object", properties, required: parts.flatMap((part) => part.required ?? []) };
}

export function typeName(schema: Schema, api: Description): string {
  const { type, items, oneOf, enum: choices } = resolve(schema, api);
  if (choices) return choices.join(" | ");
  if (items) return `list of ${typeName(items, api)}`;
  const names = oneOf?.map((alternative) => typeName(alternative, api)) ?? [type ?? "any"].flat();
  return names.filter((name) => name !== "null").join(" or ");
}
