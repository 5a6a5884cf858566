// The token is kept only while a tab is open. A new tab asks the others for it, so that a shared link just opens.
import { createStore } from "../lib/store";

const KEY = "pqslice.token";
const tabs = new BroadcastChannel(KEY);

export const token = createStore<string | null>(null);
/** Why the last session ended, if the user did not end it. */
export const endedBecause = createStore("");
export const isOpeningLink = createStore(false);

export function logIn(given: string) {
  sessionStorage.setItem(KEY, given);
  endedBecause.set("");
  token.set(given);
}

export function endSession(why = "") {
  sessionStorage.removeItem(KEY);
  endedBecause.set(why);
  token.set(null);
}

export function logOut() {
  tabs.postMessage({ ended: token.get() });
  endSession();
}

/** A link holds a code that works once, since the browser's history keeps every address. */
async function takeFromLink() {
  const code = new URLSearchParams(location.hash.slice(1)).get("code");
  if (code === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  isOpeningLink.set(true);
  try {
    const response = await fetch("/api/v1/sessions", { method: "POST", headers: { Authorization: `Bearer ${code}` } });
    const reply = (await response.json()) as { token: string; detail: string };
    if (response.ok) logIn(reply.token);
    else endedBecause.set(reply.detail);
  } catch {
    endedBecause.set("The link could not be opened; `pqslice dashboard` prints another.");
  }
  isOpeningLink.set(false);
}

export const isWellFormed = (given: string) => /^[!-~]+$/.test(given);

export function resumeSession() {
  token.set(sessionStorage.getItem(KEY));
  void takeFromLink();
  addEventListener("hashchange", takeFromLink);
  let isAsking = !token.get();
  tabs.onmessage = ({ data }: MessageEvent<{ asks?: true; offers?: string; ended?: string }>) => {
    if (data.asks && token.get()) tabs.postMessage({ offers: token.get() });
    if (data.ended && data.ended === token.get()) endSession();
    if (data.offers && isAsking) {
      isAsking = false;
      if (!token.get()) logIn(data.offers);
    }
  };
  if (isAsking) tabs.postMessage({ asks: true });
}
