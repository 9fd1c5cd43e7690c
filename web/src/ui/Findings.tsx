import { CircleAlert, TriangleAlert } from "lucide-react";
import type { ReactNode } from "react";
import type { Finding } from "../api/types";

/** Text whose `backticked` parts are set as code. */
export function Prose({ text }: { text: string }) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part));
}

export function Findings({ findings, actions }: { findings: Finding[]; actions?: (finding: Finding) => ReactNode }) {
  if (!findings.length) return null;
  return (
    <ul className="stack tight">
      {findings.map((finding, index) => {
        const Icon = finding.severity === "error" ? CircleAlert : TriangleAlert;
        const place = [finding.file, finding.line && `line ${finding.line}`].filter(Boolean).join(", ");
        return (
          <li key={index} className={`notice ${finding.severity}`}>
            <Icon role="img" aria-label={finding.severity} />
            <div>
              <p className="cause">
                <Prose text={finding.message} />
              </p>
              <p>
                <Prose text={finding.remedy} />
              </p>
              <p className="place">{place}</p>
              <div className="row">{actions?.(finding)}</div>
            </div>
          </li>
        );
      })}
    </ul>
  );
}
