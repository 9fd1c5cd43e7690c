import { Keyboard } from "lucide-react";
import { useEffect, useState } from "react";
import { link, navigate } from "../lib/router";
import { remembered, useStore } from "../lib/store";
import { IconButton, Toggle } from "../ui/Controls";
import { Dialog } from "../ui/Dialog";
import { SECTIONS } from "./sections";

/** Single keys get in the way of speech input, so they can be turned off. */
const turnedOff = remembered("shortcuts-off");

const HELP = [
  ["n", "New job"],
  ["/", "Search"],
  ["j k", "Next or previous job in the list"],
  ["x", "Select that job, to compare it"],
  ...SECTIONS.map(({ key, name }) => [`g ${key}`, `Go to ${name}`]),
  ["+ - 0", "Zoom the focused chart"],
  ["← →", "Move along it"],
  ["?", "This list"],
];

function focusRow(by: number) {
  const rows = [...document.querySelectorAll<HTMLElement>("[data-row-link]")];
  const at = rows.findIndex((row) => row.closest("tr")?.contains(document.activeElement));
  rows[Math.max(at + by, 0)]?.focus();
}

const ACTIONS: Record<string, () => void> = {
  n: () => navigate(link("/new")),
  "/": () => document.querySelector<HTMLElement>("[type=search]")?.focus(),
  j: () => focusRow(1),
  k: () => focusRow(-1),
  x: () => document.activeElement?.closest("tr")?.querySelector<HTMLElement>("[type=checkbox]")?.click(),
  ...Object.fromEntries(SECTIONS.map(({ key, path }) => [`g ${key}`, () => navigate(link(path))])),
};

export function Shortcuts() {
  const [helping, setHelping] = useState(false);
  const off = useStore(turnedOff) !== null;
  useEffect(() => {
    let previous = "";
    const press = (event: KeyboardEvent) => {
      // On a page with a form, a stray key must not lose what was typed.
      const typing = (event.target as Element).closest("input:not([type=checkbox]), textarea, select, form, dialog");
      if (off || typing || event.ctrlKey || event.metaKey || event.altKey) return;
      const action =
        event.key === "?" ? () => setHelping(true) : ACTIONS[previous === "g" ? `g ${event.key}` : event.key];
      previous = event.key;
      if (action) event.preventDefault();
      action?.();
    };
    addEventListener("keydown", press);
    return () => removeEventListener("keydown", press);
  }, [off]);
  return (
    <>
      <IconButton icon={Keyboard} label="Keyboard shortcuts" onClick={() => setHelping(true)} />
      {helping && (
        <Dialog title="Keyboard shortcuts" onClose={() => setHelping(false)}>
          <dl className="pairs">
            {HELP.map(([keys = "", effect]) => (
              <div key={keys}>
                <dt>{effect}</dt>
                <dd>
                  {keys.split(" ").map((key) => (
                    <kbd key={key}>{key}</kbd>
                  ))}
                </dd>
              </div>
            ))}
          </dl>
          <Toggle label="Use these shortcuts" checked={!off} onChange={(on) => turnedOff.set(on ? null : "off")} />
        </Dialog>
      )}
    </>
  );
}
