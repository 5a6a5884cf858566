import { createStore } from "./store";

type Theme = "light" | "dark";
const KEY = "pqslice.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const ofSystem = (): Theme => (systemIsDark.matches ? "dark" : "light");

export const theme = createStore<Theme>("light");

function apply() {
  const chosen = localStorage.getItem(KEY);
  const now = chosen === "light" || chosen === "dark" ? chosen : ofSystem();
  document.documentElement.dataset.theme = now;
  theme.set(now);
}

/** Choosing what the system has anyway goes back to following the system. */
export function chooseTheme(next: Theme) {
  if (next === ofSystem()) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, next);
  apply();
}

systemIsDark.addEventListener("change", apply);
apply();
