import type { ReactNode, SubmitEvent } from "react";
import { Problem } from "../../ui/States";

interface DialogFormProps {
  verb: string;
  change: { isPending: boolean; error: Error | null };
  onSubmit: () => void;
  children: ReactNode;
}

export function DialogForm({ verb, change, onSubmit, children }: DialogFormProps) {
  const submit = (event: SubmitEvent) => {
    event.preventDefault();
    onSubmit();
  };
  return (
    <form className="stack" onSubmit={submit}>
      {children}
      <Problem error={change.error} />
      <div className="row end">
        <button className="button primary" disabled={change.isPending}>
          {verb}
        </button>
      </div>
    </form>
  );
}
