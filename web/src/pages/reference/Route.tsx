import { useState, type ReactNode } from "react";
import { SERVICE } from "../../api/client";
import { curl, CURL_KEY, curlBody } from "../../lib/snippets";
import { CodeBlock } from "../../ui/Controls";
import { Prose } from "../../ui/Findings";
import { resolve, typeName, type Content, type Description, type Operation, type Schema } from "./openapi";

interface RouteProps {
  api: Description;
  method: string;
  path: string;
  operation: Operation;
}

/** Renders its content only while it is open, as schemas nest deeply. */
function Fold({ summary, className, children }: { summary: ReactNode; className?: string; children: () => ReactNode }) {
  const [open, setOpen] = useState(false);
  return (
    <details className={className} onToggle={({ currentTarget }) => setOpen(currentTarget.open)}>
      <summary>{summary}</summary>
      {open && children()}
    </details>
  );
}

/** A request with a placeholder for each required field. */
function example({ api, method, path, operation }: RouteProps): string {
  const [media, content] = Object.entries(operation.requestBody?.content ?? {})[0] ?? [];
  const { required = [], properties = {} } = resolve(content?.schema ?? {}, api);
  const placeholder = (name: string) => {
    const { enum: choices, type } = resolve(properties[name] ?? {}, api);
    if (name === "messages") return [{ role: "user", content: "Hello" }];
    return choices?.[0] ?? (type === "integer" ? 1 : type === "array" ? [name.toUpperCase()] : name.toUpperCase());
  };
  const json = curlBody(Object.fromEntries(required.map((name) => [name, placeholder(name)])));
  const form = required.map((name) => `-F ${name}=${["file", "data"].includes(name) ? "@" : ""}${name.toUpperCase()}`);
  const url = SERVICE + path.replace(/\{(\w+)\}/g, (_, name: string) => name.toUpperCase());
  const options = [...(operation.security ? [CURL_KEY] : []), ...(media === "application/json" ? json : form)];
  return curl(method.toUpperCase(), url, options);
}

export function Route(props: RouteProps) {
  const { api, method, path, operation } = props;
  const { summary = "", description = "", parameters = [], requestBody, responses } = operation;
  const asObject: Schema = {
    properties: Object.fromEntries(
      parameters.map(({ name, schema, description }) => [name, { ...schema, description }]),
    ),
    required: parameters.filter(({ required }) => required).map(({ name }) => name),
  };
  const section = (title: string, content: Content = {}, isInput = false) =>
    Object.entries(content).map(([media, { schema = {} }]) => (
      <div key={title + media}>
        <h3>
          {title} <span className="hint">{media}</span>
        </h3>
        <Fields api={api} schema={schema} isInput={isInput} />
      </div>
    ));
  const line = (
    <>
      <span className={`method ${method}`}>{method}</span>
      <code>{path}</code>
      <span className="hint">
        <Prose text={summary} />
      </span>
    </>
  );
  return (
    <Fold className="route" summary={line}>
      {() => (
        <div className="stack">
          <p>
            <Prose text={description} />
          </p>
          <CodeBlock label="the request" text={example(props)} />
          {parameters.length > 0 && section("Parameters", { "": { schema: asObject } }, true)}
          {section("Body", requestBody?.content, true)}
          {Object.entries(responses).map(
            ([status, { content }]) => status !== "default" && section(`Reply ${status}`, content),
          )}
        </div>
      )}
    </Fold>
  );
}

function Fields({ api, schema, isInput }: { api: Description; schema: Schema; isInput: boolean }) {
  const { properties = {}, required = [] } = resolve(schema, api);
  const isRequired = (name: string) => Number(isInput && required.includes(name));
  const fields = Object.entries(properties).sort(([a], [b]) => isRequired(b) - isRequired(a));
  return (
    <ul className="schema">
      {" "}
      {fields.map(([name, field]) => {
        const resolved = resolve(field, api);
        const inner = resolve(resolved.items ?? resolved, api);
        return (
          <li key={name}>
            <code>{name}</code> <span className="hint">{typeName(field, api)}</span>{" "}
            {!!isRequired(name) && <span className="tag">required</span>}
            <p className="hint">
              <Prose text={resolved.description ?? ""} />
            </p>
            {inner.properties && (
              <Fold summary="Fields">{() => <Fields api={api} schema={inner} isInput={isInput} />}</Fold>
            )}
          </li>
        );
      })}
    </ul>
  );
}
