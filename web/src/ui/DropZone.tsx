import { Upload } from "lucide-react";
import { useState, type DragEvent } from "react";
import { useChange } from "../api/queries";
import type { StoredFile } from "../api/types";
import { upload } from "../api/upload";
import { percent } from "../lib/format";
import { Progress } from "./JobParts";
import { Problem } from "./States";

// A file that misses the zone would replace the page, and the form with it.
for (const type of ["dragover", "drop"] as const) {
  addEventListener(type, (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault());
}

export function DropZone({ label, onUploaded }: { label: string; onUploaded?: (file: StoredFile) => void }) {
  const [progress, setProgress] = useState(0);
  const [over, setOver] = useState(false);
  const sending = useChange((file: File) => upload(file, setProgress));
  const take = (files: FileList | null) => {
    setProgress(0);
    if (files?.[0] && !sending.isPending) sending.mutate(files[0], { onSuccess: onUploaded });
  };
  const drag = (event: DragEvent) => {
    event.preventDefault();
    setOver(event.type === "dragover");
    if (event.type === "drop") take(event.dataTransfer.files);
  };
  return (
    <>
      <label className={over ? "drop over" : "drop"} onDragOver={drag} onDragLeave={drag} onDrop={drag}>
        <input
          type="file"
          className="unseen"
          aria-label={label}
          onChange={({ target }) => {
            take(target.files);
            target.value = "";
          }}
        />
        <Upload />
        {sending.isPending ? (
          <>
            <strong>
              Uploading {sending.variables.name}: {percent(progress)}
            </strong>
            <Progress label="Upload" value={progress} />
          </>
        ) : (
          <>
            <strong>
              Drop a file here, or <u>browse</u>
            </strong>
            <span className="hint">CSV, JSON Lines, Parquet or plain text. In Excel, save as CSV UTF-8.</span>
          </>
        )}
      </label>
      <Problem error={sending.error} />
    </>
  );
}
