import { LoaderCircle } from "lucide-react";
import { useEffect } from "react";
import { cache, meQuery, POLL_MS } from "../api/queries";
import { reachable } from "../api/session";
import { useStore } from "../lib/store";

export function Reconnecting() {
  const up = useStore(reachable);
  useEffect(() => {
    if (up) return;
    const timer = setInterval(() => void cache.prefetchQuery(meQuery), POLL_MS);
    return () => clearInterval(timer);
  }, [up]);
  return (
    <div role="status">
      {!up && (
        <p className="toast">
          <LoaderCircle className="spin" /> Reconnecting to the service
        </p>
      )}
    </div>
  );
}
