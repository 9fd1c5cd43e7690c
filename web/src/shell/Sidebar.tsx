import { useQuery } from "@tanstack/react-query";
import { LogOut, Moon, Sun } from "lucide-react";
import { meQuery } from "../api/queries";
import { apiKey } from "../api/session";
import { link, useRoute } from "../lib/router";
import { useStore } from "../lib/store";
import { theme, toggleTheme } from "../lib/theme";
import { IconButton } from "../ui/Controls";
import logo from "./logo.svg";
import { SECTIONS } from "./sections";
import { Shortcuts } from "./Shortcuts";

export function Sidebar({ onSkip }: { onSkip: () => void }) {
  const { path } = useRoute();
  const me = useQuery(meQuery).data;
  const dark = useStore(theme) === "dark";
  const current = SECTIONS.find((section) => section.path === path)?.path ?? "/";
  return (
    <header className="sidebar">
      <button className="button skip" onClick={onSkip}>
        Skip to the page
      </button>
      <a className="brand" href={link("/")}>
        <img src={logo} alt="" /> Luthier
      </a>
      <nav aria-label="Sections">
        {SECTIONS.map(({ path, name, icon: Icon }) => (
          <a key={path} href={link(path)} aria-current={path === current ? "page" : undefined}>
            <Icon /> {name}
          </a>
        ))}
      </nav>
      <div className="account">
        {me && (
          <p>
            <span className="hint">Project</span> {me.project.name}
          </p>
        )}
        <div className="row">
          <IconButton icon={dark ? Sun : Moon} label={dark ? "Light theme" : "Dark theme"} onClick={toggleTheme} />
          <Shortcuts />
          <IconButton icon={LogOut} label="Sign out" onClick={() => apiKey.set(null)} />
        </div>
      </div>
    </header>
  );
}
