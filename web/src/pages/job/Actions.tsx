import { CopyPlus, MessagesSquare, Pause, Play, Square, Trash2 } from "lucide-react";
import { api } from "../../api/client";
import { byId, cache, useChange } from "../../api/queries";
import type { Checkpoint, Job } from "../../api/types";
import { hasEnded, isActive } from "../../lib/job";
import { link, navigate } from "../../lib/router";
import { IconButton } from "../../ui/Controls";
import { Confirm, Dialog } from "../../ui/Dialog";
import { Problem } from "../../ui/States";
import { Download } from "./Download";

export function CloneLink({ job, text, className }: { job: Job; text: string; className: string }) {
  return (
    <a className={className} href={link("/new", { from: job.id })}>
      <CopyPlus /> {text}
    </a>
  );
}

export function Actions({ job, checkpoints }: { job: Job; checkpoints: Checkpoint[] }) {
  const active = isActive(job);
  const toggle = useChange(() => api.POST(`/v1/fine_tuning/jobs/{id}/${active ? "pause" : "resume"}`, byId(job.id)));
  const remove = async () => {
    await api.DELETE("/v1/fine_tuning/jobs/{id}", byId(job.id));
    cache.removeQueries({ queryKey: ["job", job.id] });
    navigate(link("/"));
  };
  return (
    <>
      {hasEnded(job) && (
        <Confirm
          title="Delete this job?"
          verb="Delete the job"
          action={remove}
          trigger={(open) => <IconButton icon={Trash2} label="Delete" onClick={open} />}
        >
          Its metrics, its checkpoints and the tuned model are deleted for good.
        </Confirm>
      )}
      {job.status !== "succeeded" && (
        // Not `disabled`, which would drop the keyboard's focus.
        <button
          className="button"
          aria-disabled={toggle.isPending || job.pause_requested}
          onClick={() => toggle.isPending || toggle.mutate()}
        >
          {active ? <Pause /> : <Play />} {active ? "Pause" : "Resume"}
        </button>
      )}
      {toggle.error && (
        <Dialog title="That did not work" onClose={toggle.reset}>
          <Problem error={toggle.error} />
        </Dialog>
      )}
      {!hasEnded(job) && (
        <Confirm
          title="Cancel this job?"
          verb="Cancel the job"
          action={() => api.POST("/v1/fine_tuning/jobs/{id}/cancel", byId(job.id))}
          trigger={(open) => (
            <button className="button" onClick={open}>
              <Square /> Cancel
            </button>
          )}
        >
          Its checkpoints stay, and it can be resumed from the last one. The steps after that are lost.
        </Confirm>
      )}
      <CloneLink job={job} text="Clone" className="button" />
      {checkpoints.length > 0 && (
        <>
          <Download job={job} checkpoints={checkpoints} />
          <a className={active ? "button" : "button primary"} href={link("/playground", { job: job.id })}>
            <MessagesSquare /> Chat
          </a>
        </>
      )}
    </>
  );
}
