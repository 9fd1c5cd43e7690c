/** Pages live after the `#`, so the server has one address to serve, under any path prefix. */

import { useMemo } from "react";
import { apiKey } from "../api/session";
import { store, useStore } from "./store";

type Query = Record<string, string | undefined>;

/** The address after the `#`. One that holds `key=` signs in, and is replaced so that history does not keep it. */
function readAddress(): string {
  const key = /^#key=(.+)/.exec(location.hash)?.[1];
  if (key) {
    apiKey.set(new URLSearchParams(`key=${key.replace(/[+&]/g, encodeURIComponent)}`).get("key"));
    history.replaceState(null, "", location.pathname);
  }
  return location.hash.slice(1);
}

const address = store(readAddress());
addEventListener("hashchange", () => address.set(readAddress()));

export function link(path: string, query: Query = {}): string {
  const search = new URLSearchParams(Object.entries(query).filter((pair): pair is [string, string] => !!pair[1]));
  return search.size ? `#${path}?${search}` : `#${path}`;
}

export function navigate(to: string) {
  location.hash = to;
}

export function useRoute() {
  const current = useStore(address);
  return useMemo(() => {
    const [pathname = "", search] = current.split("?");
    const path = pathname || "/";
    const query = new URLSearchParams(search);
    /** Changes the query without adding to the history. */
    const setQuery = (changes: Query) => {
      history.replaceState(null, "", link(path, { ...Object.fromEntries(query), ...changes }));
      address.set(readAddress());
    };
    return { path, query, setQuery };
  }, [current]);
}
