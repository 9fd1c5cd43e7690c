import { remembered, store } from "../lib/store";

export const apiKey = remembered("key");

/** Whether the server refused the last key. */
export const keyRefused = store(false);

/** False from a request that finds the service down until one that finds it up. */
export const reachable = store(true);
