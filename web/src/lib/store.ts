import { useSyncExternalStore } from "react";

export interface Store<T> {
  get: () => T;
  set: (value: T) => void;
  subscribe: (listener: () => void) => () => void;
}

/** A value that code outside React can read and change. */
export function store<T>(value: T): Store<T> {
  const listeners = new Set<() => void>();
  return {
    get: () => value,
    set(next) {
      value = next;
      for (const listener of listeners) listener();
    },
    subscribe(listener) {
      listeners.add(listener);
      return () => listeners.delete(listener);
    },
  };
}

/** A store that outlives the page, and that the browser's tabs share. */
export function remembered(name: string): Store<string | null> {
  const item = `luthier.${name}`;
  const inner = store(localStorage.getItem(item));
  addEventListener("storage", () => inner.set(localStorage.getItem(item)));
  return {
    ...inner,
    set(value) {
      if (value === null) localStorage.removeItem(item);
      else localStorage.setItem(item, value);
      inner.set(value);
    },
  };
}

export function useStore<T>({ subscribe, get }: Store<T>): T {
  return useSyncExternalStore(subscribe, get);
}
