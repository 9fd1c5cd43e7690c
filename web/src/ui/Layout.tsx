import { useId, type ReactNode } from "react";

interface PageProps {
  title: string;
  lead?: ReactNode;
  badge?: ReactNode;
  actions?: ReactNode;
  children: ReactNode;
}

export function Page({ title, lead, badge, actions, children }: PageProps) {
  return (
    <>
      <title>{`${title} · Luthier`}</title>
      <header className="page-head">
        <div>
          <div className="row">
            <h1>{title}</h1>
            {badge}
          </div>
          {lead && <p className="lead">{lead}</p>}
        </div>
        <div className="row">{actions}</div>
      </header>
      {children}
    </>
  );
}

export function Card(props: { title: ReactNode; hint?: ReactNode; actions?: ReactNode; children: ReactNode }) {
  const id = useId();
  return (
    <section className="card" aria-labelledby={id}>
      <header>
        <div>
          <h2 id={id}>{props.title}</h2>
          {props.hint && <p className="hint">{props.hint}</p>}
        </div>
        <div className="row">{props.actions}</div>
      </header>
      {props.children}
    </section>
  );
}

interface TableProps {
  label: string;
  head: ReactNode[];
  /** On a phone each row becomes a block, in which a cell's `data-label` stands in for its heading. */
  stacks?: boolean;
  children: ReactNode;
}

/** A table that scrolls sideways, by keyboard too, where it does not fit. */
export function Table({ label, head, stacks, children }: TableProps) {
  return (
    <div className={stacks ? "table stacks" : "table"} role="group" aria-label={label} tabIndex={0}>
      <table>
        <thead>
          <tr>
            {head.map((title, index) => (
              <th key={index}>{title === "" ? <span className="unseen">Actions</span> : title}</th>
            ))}
          </tr>
        </thead>
        <tbody>{children}</tbody>
      </table>
    </div>
  );
}

export function Figure({ label, value, note }: { label: string; value: ReactNode; note?: ReactNode }) {
  return (
    <div>
      <dt>{label}</dt>
      <dd className="value">{value}</dd>
      {note && <dd className="hint">{note}</dd>}
    </div>
  );
}
