// The token is kept only while a tab is open. A new tab asks the others for it, so that a shared link just opens.
import { createStore } from "../lib/store";

const KEY = "pqslice.token";
const tabs = new BroadcastChannel(KEY);

export const token = createStore<string | null>(null);
/** Why the last session ended, if the user did not end it. */
export const endedBecause = createStore("");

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

function takeFromLink() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given === null) return;
  history.replaceState(null, "", location.pathname + location.search);
  if (isWellFormed(given)) logIn(given);
}

export const isWellFormed = (given: string) => /^[!-~]+$/.test(given);

export function resumeSession() {
  token.set(sessionStorage.getItem(KEY));
  takeFromLink();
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
