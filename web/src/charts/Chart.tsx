import { useEffect, useLayoutEffect, useMemo, useRef, useState, type KeyboardEvent } from "react";
import uPlot from "uplot";
import { bytes, count, decimal, position } from "../lib/format";
import { useStore } from "../lib/store";
import { theme } from "../lib/theme";
import { Legend } from "./Legend";
import { createPlot, type Layout, type Live, type Marks } from "./plot";
import { smooth, smoothingWeight, type Line } from "./series";
import type { View } from "./view";

interface ChartProps {
  label: string;
  /** Keep it the same array between renders: each new one is smoothed and drawn again. */
  lines: Line[];
  view: View;
  /** What the x axis counts. */
  unit?: string;
  marks?: Marks;
  tall?: boolean;
  /** The label of a line to single out. */
  pointed?: string;
}

const MAX_DOTS = 60;
/** With more lines than this, the raw data behind them would be a haze. */
const CROWD = 3;
const isCrowded = (lines: Line[]) => lines.length > CROWD || lines[0]?.group !== undefined;
/** The scale and shift that each key applies. */
const KEYS: Record<string, [number, number]> = {
  "+": [0.5, 0],
  "=": [0.5, 0],
  "-": [2, 0],
  "0": [Infinity, 0],
  ArrowLeft: [1, -0.25],
  ArrowRight: [1, 0.25],
};

/** uPlot's table, and how each of its columns is drawn. */
function arrange(lines: Line[], smoothing: number, log: boolean) {
  const crowded = isCrowded(lines);
  const drawn = lines.flatMap(({ x, y, colour, metric }) => {
    const points = y.reduce((sum: number, value) => sum + Number(value !== null), 0);
    const raw = { x, y, colour, faint: false, dotted: points === 1 || (points < y.length && points <= MAX_DOTS) };
    if (!metric.noisy || !smoothing) return [raw];
    const smoothed = { ...raw, y: smooth(y, smoothingWeight(smoothing, points)) };
    return crowded ? [smoothed] : [{ ...raw, faint: true }, smoothed];
  });
  drawn.sort((a, b) => Number(b.faint) - Number(a.faint));
  const columns = drawn.map(({ y }) => (log ? y.map((value) => (value && value > 0 ? value : null)) : y));
  const x = lines[0]?.x ?? [];
  const data: uPlot.AlignedData = lines.every((line) => line.x === x)
    ? [x, ...columns]
    : uPlot.join(drawn.map((line, index) => [line.x, columns[index] ?? []]));
  const strokes = drawn.map(({ colour, faint, dotted }) => ({ colour, faint, dotted }));
  const layout: Layout = { strokes, log, crowded, inBytes: lines[0]?.metric.format === bytes };
  // As text, an equal layout is the same one, and new data needs no new plot.
  return { data, layout: JSON.stringify(layout) };
}

export function Chart({ label, lines, view, unit = "Step", marks, tall = false, pointed }: ChartProps) {
  const host = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const [cursor, setCursor] = useState<number | null>(null);
  const [focused, setFocused] = useState<number | null>(null);
  const crowded = isCrowded(lines);
  const focus = (line: number | null) =>
    crowded && plot.current?.setSeries(line === null ? null : line + 1, { focus: true });
  const log = tall && view.log;
  const { data, layout } = useMemo(() => arrange(lines, view.smoothing, log), [lines, view.smoothing, log]);
  const shownTheme = useStore(theme);

  const [from, to] = view.range;
  const format = lines[0]?.metric.format ?? decimal;
  const current: Live = {
    range: [from, to > from ? to : from + 1],
    marks: tall ? marks : marks && { ...marks, checkpoints: [] },
    format,
    onZoom: view.setZoomed,
    onCursor: setCursor,
    onFocus: setFocused,
  };
  const live = useRef(current);
  useLayoutEffect(() => void (live.current = current));

  useEffect(() => {
    const element = host.current;
    if (!element) return;
    const created = createPlot(element, JSON.parse(layout) as Layout, () => live.current);
    const resizes = new ResizeObserver(() => {
      const [width, height] = [element.clientWidth, element.clientHeight];
      if (width !== created.width || height !== created.height) created.setSize({ width, height });
    });
    resizes.observe(element);
    plot.current = created;
    return () => {
      resizes.disconnect();
      created.destroy();
    };
  }, [layout, shownTheme]);

  useEffect(() => plot.current?.setData(data), [data, from, to, marks, shownTheme]);

  const singled = lines.findIndex(({ label }) => label === pointed);
  useEffect(() => {
    if (crowded) plot.current?.setSeries(singled < 0 ? null : singled + 1, { focus: true });
  }, [crowded, singled]);

  const press = (event: KeyboardEvent) => {
    const move = KEYS[event.key];
    if (!move || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    view.move(...move);
  };
  return (
    <figure className={tall ? "chart tall" : "chart"} aria-label={label}>
      <figcaption className="legend">
        <Legend lines={lines} cursor={cursor} focused={focused} onFocus={focus} />
        {tall && !!marks?.checkpoints.length && <span className="key checkpoint">Checkpoint</span>}
        {tall && !!marks?.resumes.length && <span className="key resume">Resumed</span>}
        <span className="cursor">{cursor !== null && `${unit} ${position(cursor)}`}</span>
      </figcaption>
      <div
        ref={host}
        className="plot"
        role="img"
        aria-label={`${label}, ${unit.toLowerCase()} ${count(from)} to ${count(to)}`}
        tabIndex={tall ? 0 : undefined}
        onKeyDown={press}
      />
    </figure>
  );
}
