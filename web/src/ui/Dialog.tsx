import { X } from "lucide-react";
import { useId, useState, type ReactNode } from "react";
import { useChange } from "../api/queries";
import { IconButton } from "./Controls";
import { Problem } from "./States";

function open(dialog: HTMLDialogElement | null) {
  const opener = document.activeElement;
  dialog?.showModal();
  dialog?.querySelector<HTMLElement>("form :is(input, textarea)")?.focus();
  // Removing a dialog does not give the focus back as closing it does.
  return () => queueMicrotask(() => opener instanceof HTMLElement && opener.focus());
}

/** Open for as long as it is rendered. */
export function Dialog({ title, onClose, children }: { title: string; onClose: () => void; children: ReactNode }) {
  const id = useId();
  return (
    <dialog ref={open} aria-labelledby={id} closedby="any" onClose={onClose}>
      <header>
        <h2 id={id}>{title}</h2>
        <IconButton icon={X} label="Close" onClick={onClose} />
      </header>
      <div className="stack">{children}</div>
    </dialog>
  );
}

interface OpensProps {
  title: string;
  trigger: (open: () => void) => ReactNode;
  children: (close: () => void) => ReactNode;
}

/** A control and the dialog that it opens. */
export function Opens({ title, trigger, children }: OpensProps) {
  const [isOpen, setOpen] = useState(false);
  const close = () => setOpen(false);
  return (
    <>
      {trigger(() => setOpen(true))}
      {isOpen && (
        <Dialog title={title} onClose={close}>
          {children(close)}
        </Dialog>
      )}
    </>
  );
}

interface ConfirmProps extends Omit<OpensProps, "children"> {
  verb: string;
  action: () => Promise<unknown>;
  children: ReactNode;
}

/** Asks before an action that cannot be undone. */
export function Confirm({ verb, action, children, ...dialog }: ConfirmProps) {
  const change = useChange(action);
  return (
    <Opens {...dialog}>
      {(close) => (
        <>
          <p>{children}</p>
          <Problem error={change.error} />
          <div className="row end">
            <button className="button" onClick={close}>
              Keep it
            </button>
            <button
              className="button danger"
              disabled={change.isPending}
              onClick={() => change.mutate(undefined, { onSuccess: close })}
            >
              {verb}
            </button>
          </div>
        </>
      )}
    </Opens>
  );
}
