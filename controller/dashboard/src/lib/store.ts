import { useSyncExternalStore } from "react";

/** One value that lives outside React, and that components can follow. */
export function createStore<Value>(value: Value) {
  const listeners = new Set<() => void>();
  const get = () => value;
  const subscribe = (listener: () => void) => {
    listeners.add(listener);
    return () => void listeners.delete(listener);
  };
  const set = (next: Value) => {
    if (Object.is(next, value)) return;
    value = next;
    for (const listener of listeners) listener();
  };
  return { get, set, subscribe, useValue: () => useSyncExternalStore(subscribe, get) };
}
