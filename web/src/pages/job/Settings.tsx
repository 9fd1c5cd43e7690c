import { useQuery } from "@tanstack/react-query";
import { filesQuery } from "../../api/queries";
import type { Job } from "../../api/types";
import { describeSetting } from "../../lib/job";
import { flatten, specOf } from "../../lib/spec";
import { DataPreview } from "../../ui/DataPreview";
import { Findings } from "../../ui/Findings";
import { CopyAsCode } from "../../ui/JobParts";
import { Card } from "../../ui/Layout";

export function Settings({ job }: { job: Job }) {
  const files = useQuery(filesQuery).data;
  const spec = specOf(job);
  const { id, fine_tuned_model, model_revision, worker, preflight } = job;
  const facts = Object.entries({ id, fine_tuned_model, model_revision, worker, ...flatten(spec) });
  return (
    <div className="columns">
      <Card title="Settings" hint="As resolved." actions={<CopyAsCode spec={spec} />}>
        <dl className="pairs settings" tabIndex={0}>
          {facts
            .filter(([, value]) => value != null)
            .map(([path, value]) => (
              <div key={path}>
                <dt>{path}</dt>
                <dd className="verbatim">{describeSetting(value, files)}</dd>
              </div>
            ))}
        </dl>
      </Card>
      {preflight?.training && (
        <Card title="Data" hint="As it was checked before training.">
          <Findings findings={preflight.findings} />
          <DataPreview data={preflight.training} />
        </Card>
      )}
    </div>
  );
}
