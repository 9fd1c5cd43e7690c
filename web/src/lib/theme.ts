import { remembered, store } from "./store";

const system = matchMedia("(prefers-color-scheme: dark)");
const choice = remembered("theme");
const systemTheme = () => (system.matches ? "dark" : "light");

export const theme = store("");

function apply() {
  const shown = choice.get() ?? systemTheme();
  document.documentElement.style.colorScheme = shown;
  theme.set(shown);
}

apply();
choice.subscribe(apply);
system.addEventListener("change", apply);

/** Switching back to the system's theme follows the system again. */
export function toggleTheme() {
  const next = theme.get() === "dark" ? "light" : "dark";
  choice.set(next === systemTheme() ? null : next);
}
