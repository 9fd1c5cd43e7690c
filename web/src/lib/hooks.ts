import { useEffect, useState } from "react";
import { store, useStore } from "./store";

/** `value`, once it has stopped changing. */
export function useSettled<T>(value: T, milliseconds: number): T {
  const [settled, setSettled] = useState(value);
  useEffect(() => {
    const timer = setTimeout(() => setSettled(value), milliseconds);
    return () => clearTimeout(timer);
  }, [value, milliseconds]);
  return settled;
}

const clock = store(Date.now() / 1000);
setInterval(() => clock.set(Date.now() / 1000), 1000);

/** Unix seconds, ticking. */
export const useNow = () => useStore(clock);

const visible = store(!document.hidden);
document.addEventListener("visibilitychange", () => visible.set(!document.hidden));

export const useVisible = () => useStore(visible);
