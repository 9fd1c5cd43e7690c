import { useMutation, useQuery } from "@tanstack/react-query";
import { Download, Trash2 } from "lucide-react";
import { api, body } from "../api/client";
import { byId, filesQuery } from "../api/queries";
import type { StoredFile } from "../api/types";
import { bytes } from "../lib/format";
import { link } from "../lib/router";
import { save } from "../lib/save";
import { IconButton } from "../ui/Controls";
import { Confirm } from "../ui/Dialog";
import { DropZone } from "../ui/DropZone";
import { Page, Table } from "../ui/Layout";
import { Loaded, Problem } from "../ui/States";
import { Time } from "../ui/Time";

export function FilesPage() {
  const files = useQuery(filesQuery);
  const download = useMutation({
    mutationFn: async ({ id, filename }: StoredFile) =>
      save(await body(api.GET("/v1/files/{id}/content", { ...byId(id), parseAs: "blob" })), filename),
  });
  const row = (file: StoredFile) => (
    <tr key={file.id}>
      <td className="name">
        <strong>{file.filename}</strong>
        <p className="hint">{file.id}</p>
      </td>
      <td>{file.purpose}</td>
      <td>{bytes(file.bytes)}</td>
      <td className="hint">
        <Time at={file.created_at} />
      </td>
      <td className="actions">
        {file.purpose === "fine-tune" && (
          <a className="button small" href={link("/new", { file: file.id })}>
            Train on it
          </a>
        )}
        <IconButton icon={Download} label={`Download ${file.filename}`} onClick={() => download.mutate(file)} />
        <Confirm
          title={`Delete ${file.filename}?`}
          verb="Delete the file"
          action={() => api.DELETE("/v1/files/{id}", byId(file.id))}
          trigger={(open) => <IconButton icon={Trash2} label={`Delete ${file.filename}`} onClick={open} />}
        >
          Jobs that were created with it still train, but no new job can use it.
        </Confirm>
      </td>
    </tr>
  );
  return (
    <Page title="Files" lead="What has been uploaded to train on.">
      <DropZone label="Upload a file" />
      <Problem error={download.error} />
      <Loaded query={files}>
        {(files) =>
          files.length ? (
            <div className="card flush">
              <Table label="Files" head={["Name", "Purpose", "Size", "Added", ""]} stacks>
                {files.map(row)}
              </Table>
            </div>
          ) : (
            <p className="waiting">Nothing has been uploaded yet.</p>
          )
        }
      </Loaded>
    </Page>
  );
}
