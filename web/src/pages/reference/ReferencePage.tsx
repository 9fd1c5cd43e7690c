import { useQuery } from "@tanstack/react-query";
import { useState } from "react";
import { send, SERVICE } from "../../api/client";
import { SETTLED } from "../../api/queries";
import { words } from "../../lib/format";
import { pythonClient } from "../../lib/snippets";
import { CodeBlock } from "../../ui/Controls";
import { Card, Page } from "../../ui/Layout";
import { Loaded } from "../../ui/States";
import type { Description } from "./openapi";
import { Route } from "./Route";

const ADDRESS = `${SERVICE}/openapi.json`;
const QUICK_START = `${pythonClient(SERVICE)}
file = client.files.create(file=open("train.jsonl", "rb"), purpose="fine-tune")
job = client.fine_tuning.jobs.create(model="HuggingFaceTB/SmolLM2-135M-Instruct", training_file=file.id)`;

export function ReferencePage() {
  const [search, setSearch] = useState("");
  const description = useQuery({
    queryKey: ["openapi"],
    queryFn: async () => (await (await send(new Request(ADDRESS))).json()) as Description,
    ...SETTLED,
  });
  const raw = (
    <a className="button" href={ADDRESS}>
      openapi.json
    </a>
  );
  return (
    <Page title="API" lead="Luthier serves OpenAI’s fine-tuning API, so OpenAI’s SDKs drive it." actions={raw}>
      <CodeBlock label="the Python example" text={QUICK_START} />
      <input
        type="search"
        aria-label="Search routes"
        placeholder="Search routes"
        value={search}
        onChange={({ target }) => setSearch(target.value)}
      />
      <Loaded query={description}>{(api) => <Routes api={api} search={search.toLowerCase()} />}</Loaded>
    </Page>
  );
}

/** Routes go in the order in which a job meets them. */
const ORDER = ["/v1/files", "/v1/fine_tuning", "/v1/chat", "/v1", "/"];
const rank = (path: string) => ORDER.findIndex((start) => path.startsWith(start));

function Routes({ api, search }: { api: Description; search: string }) {
  const routes = Object.entries(api.paths)
    .flatMap(([path, methods]) => Object.entries(methods).map(([method, operation]) => ({ path, method, operation })))
    .filter(({ method, path, operation }) => `${method} ${path} ${operation.summary}`.toLowerCase().includes(search))
    .sort((a, b) => rank(a.path) - rank(b.path));
  if (!routes.length) return <p className="waiting">No route matches.</p>;
  return [...Map.groupBy(routes, ({ operation }) => operation.tags?.[0] ?? "other")].map(([tag, routes]) => (
    <Card key={tag} title={words(tag)}>
      <div>
        {routes.map((route) => (
          <Route key={route.method + route.path} api={api} {...route} />
        ))}
      </div>
    </Card>
  ));
}
