/** Changes to the form that are one click away. */

import type { Finding, Preview } from "../../api/types";
import { roleOf, ROLES } from "../../lib/columns";
import { plural } from "../../lib/format";
import { flatten, get, setAll, shown, type Spec } from "../../lib/spec";
import { parseMapping, SETTINGS } from "./settings";

export interface Fix {
  label: string;
  changes: Spec;
}

const PLAIN_WORDS: Record<string, string> = {
  "data.overlong: drop": "Leave out the long rows",
  "data.overlong: truncate": "Cut the long rows short",
  "data.invalid_rows: skip": "Skip the faulty rows",
  "method.type: dpo": "Train on preferences",
};

function describe(changes: Spec, columns: string[]): string {
  const roles = columns.flatMap((name) => {
    const role = roleOf(name, setAll({}, changes));
    return role ? `“${name}” as the ${ROLES[role].toLowerCase()}` : [];
  });
  if (roles.length) return `Use ${roles.join(" and ")}`;
  const phrases = Object.entries(changes).map(
    ([path, value]) =>
      PLAIN_WORDS[`${path}: ${shown(value)}`] ?? `Set ${SETTINGS.get(path)?.label.toLowerCase()} to ${shown(value)}`,
  );
  return phrases.join("; ");
}

/** A remedy writes the settings that would help as YAML in backticks. */
export function fixesFor(finding: Finding, columns: string[]): Fix[] {
  return [...finding.remedy.matchAll(/`([^`]+)`/g)].flatMap(([, code = ""]) => {
    const changes = flatten(parseMapping(code) ?? {});
    const paths = Object.keys(changes);
    return paths.length && paths.every((path) => SETTINGS.has(path))
      ? { label: describe(changes, columns), changes }
      : [];
  });
}

const FEW_STEPS = 40;
const ENOUGH_STEPS = 60;
const ROWS_TO_SPARE = 50;

/** What someone who has tuned models before would change. */
export function tipsFor({ spec, training, validation, total_steps }: Preview, draft: Spec): (Fix & { why: string })[] {
  if (!spec || !training || !total_steps) return [];
  const tips = [];
  const chosen = ["n_epochs", "max_steps", "batch_size", "learning_rate"].some((name) =>
    get(draft, `hyperparameters.${name}`),
  );
  if (total_steps < FEW_STEPS && !chosen && spec.method?.type !== "dpo") {
    // Smaller batches come first, as each further epoch costs time and keeps a checkpoint.
    const batch = Math.max(Math.floor((training.sequences * (spec.hyperparameters?.n_epochs ?? 1)) / ENOUGH_STEPS), 2);
    const epochs = Math.min(Math.ceil(ENOUGH_STEPS / Math.ceil(training.sequences / batch)), 20);
    tips.push({
      why: `${plural(total_steps, "step")} may be too few to change the model much.`,
      label: "Take more steps, at a higher rate",
      changes: {
        "hyperparameters.n_epochs": epochs,
        "hyperparameters.batch_size": batch,
        "hyperparameters.learning_rate": 0.001,
      },
    });
  }
  if (!validation && training.rows >= ROWS_TO_SPARE) {
    tips.push({
      why: "Rows that are kept out of training show whether the model learns or only memorizes.",
      label: "Keep 10% for validation",
      changes: { "evaluation.holdout": 0.1 },
    });
  }
  return tips;
}
