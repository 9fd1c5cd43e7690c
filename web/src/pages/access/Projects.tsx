import { useQuery } from "@tanstack/react-query";
import { Pencil, Plus } from "lucide-react";
import { useState } from "react";
import { api, body } from "../../api/client";
import { byId, EVERYTHING, useChange } from "../../api/queries";
import type { Project } from "../../api/types";
import { link } from "../../lib/router";
import { Field, IconButton, Toggle } from "../../ui/Controls";
import { Opens } from "../../ui/Dialog";
import { Card, Table } from "../../ui/Layout";
import { Loaded } from "../../ui/States";
import { DialogForm } from "./DialogForm";

export function Projects() {
  const projects = useQuery({
    queryKey: ["projects"],
    queryFn: async () => (await body(api.GET("/v1/projects", { params: { query: EVERYTHING } }))).data,
  });
  const trigger = (open: () => void) => (
    <button className="button" onClick={open}>
      <Plus /> New project
    </button>
  );
  const create = (
    <Opens title="New project" trigger={trigger}>
      {(close) => <ProjectForm onSaved={close} />}
    </Opens>
  );
  return (
    <Card title="Projects" hint="No project sees another’s jobs or files." actions={create}>
      <Loaded query={projects}>
        {(projects) => (
          <Table label="List of projects" head={["Name", "May read", "Hub token", ""]} stacks>
            {projects.map((project) => (
              <tr key={project.id}>
                <td className="name">
                  <strong>{project.name}</strong>
                </td>
                <td className="hint">
                  {["Uploads and the Hub", ...project.roots].map((place) => (
                    <p key={place}>{place}</p>
                  ))}
                </td>
                <td className="hint" data-label="Hub token">
                  {project.has_hub_token ? "Set" : "None"}
                </td>
                <td className="actions">
                  <a className="button small" href={link("/keys", { project: project.name })}>
                    Show keys
                  </a>
                  <Opens
                    title={project.name}
                    trigger={(open) => <IconButton icon={Pencil} label={`Edit ${project.name}`} onClick={open} />}
                  >
                    {(close) => <ProjectForm project={project} onSaved={close} />}
                  </Opens>
                </td>
              </tr>
            ))}
          </Table>
        )}
      </Loaded>
    </Card>
  );
}

function ProjectForm({ project, onSaved }: { project?: Project; onSaved: () => void }) {
  const [name, setName] = useState("");
  const [roots, setRoots] = useState(project?.roots.join("\n") ?? "");
  const [token, setToken] = useState("");
  const [removeToken, setRemoveToken] = useState(false);
  const save = useChange(() => {
    const fields = {
      roots: roots.split("\n").flatMap((root) => root.trim() || []),
      ...((token || removeToken) && { hub_token: removeToken ? "" : token.trim() }),
    };
    return project
      ? api.POST("/v1/projects/{id}", { ...byId(project.id), body: fields })
      : api.POST("/v1/projects", { body: { name, ...fields } });
  });
  const tokenHint = project?.has_hub_token
    ? "Leave it empty to keep the one that is set."
    : "Optional. For gated and private models.";
  return (
    <DialogForm verb="Save the project" change={save} onSubmit={() => save.mutate(undefined, { onSuccess: onSaved })}>
      {!project && (
        <Field label="Name">
          {(control) => (
            <input {...control} required maxLength={64} value={name} onChange={({ target }) => setName(target.value)} />
          )}
        </Field>
      )}
      <Field label="Folders and buckets that its jobs may read" hint="One a line, such as /data or s3://bucket/team.">
        {(control) => (
          <textarea {...control} rows={3} value={roots} onChange={({ target }) => setRoots(target.value)} />
        )}
      </Field>
      <Field label="Hugging Face token" hint={tokenHint}>
        {(control) => (
          <input
            {...control}
            type="password"
            autoComplete="off"
            value={token}
            onChange={({ target }) => setToken(target.value)}
          />
        )}
      </Field>
      {project?.has_hub_token && <Toggle label="Remove the token" checked={removeToken} onChange={setRemoveToken} />}
    </DialogForm>
  );
}
