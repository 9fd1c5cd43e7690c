import { Compass } from "lucide-react";
import { Component, useEffect, useRef, type ReactNode } from "react";
import { apiKey } from "../api/session";
import { link, useRoute } from "../lib/router";
import { useStore } from "../lib/store";
import { KeysPage } from "../pages/access/KeysPage";
import { ComparePage } from "../pages/compare/ComparePage";
import { FilesPage } from "../pages/FilesPage";
import { JobPage } from "../pages/job/JobPage";
import { JobsPage } from "../pages/jobs/JobsPage";
import { NewJobPage } from "../pages/new/NewJobPage";
import { PlaygroundPage } from "../pages/playground/PlaygroundPage";
import { ReferencePage } from "../pages/reference/ReferencePage";
import { WorkersPage } from "../pages/WorkersPage";
import { Page } from "../ui/Layout";
import { Empty, Problem } from "../ui/States";
import { Reconnecting } from "./Reconnecting";
import { Sidebar } from "./Sidebar";
import { SignIn } from "./SignIn";

const PAGES: Record<string, ReactNode> = {
  "/": <JobsPage />,
  "/new": <NewJobPage />,
  "/compare": <ComparePage />,
  "/playground": <PlaygroundPage />,
  "/files": <FilesPage />,
  "/workers": <WorkersPage />,
  "/keys": <KeysPage />,
  "/reference": <ReferencePage />,
};

export function App() {
  const key = useStore(apiKey);
  return key ? <Shell key={key} /> : <SignIn />;
}

function Shell() {
  const { path } = useRoute();
  const main = useRef<HTMLElement>(null);
  // As after loading a page, reading and tabbing start at its top.
  useEffect(() => {
    main.current?.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [path]);
  const job = /^\/jobs\/([\w-]+)$/.exec(path)?.[1];
  return (
    <div className="shell">
      <Sidebar onSkip={() => main.current?.focus()} />
      <main ref={main} tabIndex={-1}>
        <Boundary key={path}>{job ? <JobPage id={job} /> : (PAGES[path] ?? <NotFound />)}</Boundary>
      </main>
      <Reconnecting />
    </div>
  );
}

function NotFound() {
  const back = (
    <a className="button" href={link("/")}>
      See all jobs
    </a>
  );
  return (
    <Page title="Not found">
      <Empty icon={Compass} title="There is no such page" action={back}>
        The link may have been cut short.
      </Empty>
    </Page>
  );
}

/** A page that throws leaves the rest of the dashboard working. */
class Boundary extends Component<{ children: ReactNode }, { error: Error | null }> {
  state = { error: null };
  static getDerivedStateFromError = (error: Error) => ({ error });

  render() {
    const { error } = this.state;
    return error ? <Problem error={error} retry={() => location.reload()} /> : this.props.children;
  }
}
