import { useQuery } from "@tanstack/react-query";
import { Plus, Trash2 } from "lucide-react";
import { useState } from "react";
import { api, body, SERVICE } from "../../api/client";
import { byId, EVERYTHING, meQuery, useChange } from "../../api/queries";
import type { ApiKey } from "../../api/types";
import { useRoute } from "../../lib/router";
import { CodeBlock, Field, IconButton, Toggle } from "../../ui/Controls";
import { Confirm, Opens } from "../../ui/Dialog";
import { Card, Page, Table } from "../../ui/Layout";
import { Loaded } from "../../ui/States";
import { Time } from "../../ui/Time";
import { DialogForm } from "./DialogForm";
import { Projects } from "./Projects";

export function KeysPage() {
  const me = useQuery(meQuery).data;
  const project = useRoute().query.get("project") ?? undefined;
  const keys = useQuery({
    queryKey: ["keys", project],
    queryFn: async () => (await body(api.GET("/v1/keys", { params: { query: { ...EVERYTHING, project } } }))).data,
  });
  const trigger = (open: () => void) => (
    <button className="button primary" onClick={open}>
      <Plus /> New key
    </button>
  );
  const create = (
    <Opens title="New key" trigger={trigger}>
      {() => <NewKey project={project} mayGrantAdmin={!!me?.admin} />}
    </Opens>
  );
  return (
    <Page title="Keys" lead="A key opens one project’s jobs and files, here and through the API." actions={create}>
      <Card title={`Keys of ${project ?? me?.project.name ?? "this project"}`}>
        <Loaded query={keys}>
          {(keys) =>
            keys.length ? (
              <Table label="List of keys" head={["Name", "Key", "Created", "Last used", ""]} stacks>
                {keys.map((key) => (
                  <KeyRow key={key.id} apiKey={key} inUse={key.id === me?.key.id} />
                ))}
              </Table>
            ) : (
              <p className="waiting">This project has no keys yet.</p>
            )
          }
        </Loaded>
      </Card>
      {me?.admin && <Projects />}
    </Page>
  );
}

function KeyRow({ apiKey, inUse }: { apiKey: ApiKey; inUse: boolean }) {
  const { id, name, admin, redacted_value, created_at, last_used_at } = apiKey;
  return (
    <tr>
      <td className="name">
        <strong>{name}</strong> {admin && <span className="tag">admin</span>}{" "}
        {inUse && <span className="tag">signed in</span>}
      </td>
      <td className="hint">{redacted_value ? <code>{redacted_value}</code> : "Set on the server"}</td>
      <td className="hint" data-label="Created">
        <Time at={created_at} />
      </td>
      <td className="hint" data-label="Last used">
        {last_used_at ? <Time at={last_used_at} /> : "Never"}
      </td>
      <td className="actions">
        {redacted_value && (
          <Confirm
            title={`Revoke ${name}?`}
            verb="Revoke the key"
            action={() => api.DELETE("/v1/keys/{id}", byId(id))}
            trigger={(open) => <IconButton icon={Trash2} label={`Revoke ${name}`} onClick={open} />}
          >
            Whatever uses it stops working{inUse && ", and you are signed out"}. Its jobs go on.
          </Confirm>
        )}
      </td>
    </tr>
  );
}

function NewKey({ project, mayGrantAdmin }: { project?: string; mayGrantAdmin: boolean }) {
  const [name, setName] = useState("");
  const [admin, setAdmin] = useState(false);
  const create = useChange(() => body(api.POST("/v1/keys", { body: { name, project, admin } })));
  const secret = create.data?.secret;
  if (secret) {
    return (
      <>
        <p role="status">Copy the key now. It is not shown again.</p>
        <CodeBlock label="the key" text={secret} />
        <p className="hint">Or share this link, which signs in with it.</p>
        <CodeBlock label="the link" text={`${SERVICE}/#key=${secret}`} />
      </>
    );
  }
  return (
    <DialogForm verb="Create the key" change={create} onSubmit={create.mutate}>
      <Field label="Name" hint="Who or what will use it.">
        {(control) => (
          <input {...control} required maxLength={64} value={name} onChange={({ target }) => setName(target.value)} />
        )}
      </Field>
      {mayGrantAdmin && <Toggle label="Admin: manages all projects and keys" checked={admin} onChange={setAdmin} />}
    </DialogForm>
  );
}
