import { Scan, ZoomIn, ZoomOut } from "lucide-react";
import { useState } from "react";
import { remembered, useStore } from "../lib/store";
import { IconButton, Toggle } from "../ui/Controls";

export type Range = [number, number];

const smoothing = remembered("smoothing");
const logScale = remembered("log-scale");

/** How a page's charts, which move together, show `whole`. A zoom holds only on the axis that it was made on. */
export function useView(whole: Range, axis = "step") {
  const [zooms, setZooms] = useState<Record<string, Range | null>>({});
  const zoomed = zooms[axis] ?? null;
  const setZoomed = (range: Range | null) => setZooms({ [axis]: range });
  const [first, last] = whole;
  const range = zoomed ?? whole;
  /** Scales the range about its middle and moves it by a share of its width, within the whole. */
  const move = (scale: number, shift: number) => {
    const width = Math.max((range[1] - range[0]) * scale, (last - first) / 1e5);
    const start = (range[0] + range[1] - width) / 2 + shift * width;
    const from = Math.max(first, Math.min(start, last - width));
    setZoomed(width >= last - first ? null : [from, from + width]);
  };
  return {
    range,
    isZoomed: zoomed !== null,
    setZoomed,
    move,
    smoothing: Number(useStore(smoothing) ?? 0.5),
    log: useStore(logScale) !== null,
  };
}

export type View = ReturnType<typeof useView>;

export function ViewControls({ view }: { view: View }) {
  return (
    <>
      <label className="inline">
        Smoothing
        <input
          type="range"
          max={1}
          step={0.05}
          value={view.smoothing}
          onChange={(event) => smoothing.set(event.target.value)}
        />
      </label>
      <Toggle label="Log scale" checked={view.log} onChange={(on) => logScale.set(on ? "on" : null)} />
      <span className="row joined">
        <IconButton icon={ZoomIn} label="Zoom in" onClick={() => view.move(0.5, 0)} />
        <IconButton icon={ZoomOut} label="Zoom out" disabled={!view.isZoomed} onClick={() => view.move(2, 0)} />
        <IconButton icon={Scan} label="Show all" disabled={!view.isZoomed} onClick={() => view.setZoomed(null)} />
      </span>
    </>
  );
}
