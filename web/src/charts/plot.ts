/** uPlot's options, in the page's colours. */

import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { position } from "../lib/format";
import { colourOf, type Metric } from "./series";
import type { Range } from "./view";

export interface Marks {
  checkpoints: number[];
  resumes: number[];
}

/** One of uPlot's series. A faint one is the raw data behind a smoothed line. */
export interface Stroke {
  colour: number;
  faint: boolean;
  dotted: boolean;
}

/** What is read at each draw, and so can change without a new plot. */
export interface Live {
  range: Range;
  marks?: Marks;
  format: Metric["format"];
  onZoom: (range: Range | null) => void;
  onCursor: (x: number | null) => void;
  onFocus: (stroke: number | null) => void;
}

const FONT = '11px "Instrument Sans Variable", sans-serif';

/** A canvas knows no CSS variables. */
function resolve(host: HTMLElement, colour: string): string {
  host.style.color = colour;
  return getComputedStyle(host).color;
}

/** A resume is a dashed line, and a checkpoint a notch on the axis. */
function drawMarks(plot: uPlot, { checkpoints, resumes }: Marks, colour: string) {
  const { ctx, bbox } = plot;
  const [unit, bottom] = [uPlot.pxRatio, bbox.top + bbox.height];
  const places = (steps: number[]) =>
    steps
      .map((step) => plot.valToPos(step, "x", true))
      .filter((x) => x >= bbox.left && x <= bbox.left + bbox.width + 1);
  const [lines, notches] = [new Path2D(), new Path2D()];
  for (const x of places(resumes)) lines.addPath(new Path2D(`M${x} ${bbox.top}V${bottom}`));
  for (const x of places(checkpoints)) {
    notches.addPath(new Path2D(`M${x} ${bottom + 4 * unit}l${3.5 * unit} ${6 * unit}h${-7 * unit}z`));
  }
  ctx.save();
  ctx.strokeStyle = ctx.fillStyle = colour;
  ctx.lineWidth = unit;
  ctx.setLineDash([4 * unit, 4 * unit]);
  ctx.stroke(lines);
  ctx.fill(notches);
  ctx.restore();
}

/** What a plot is built for. A crowded one dims all lines but the one under the pointer. */
export interface Layout {
  strokes: Stroke[];
  log: boolean;
  crowded: boolean;
  inBytes: boolean;
}

const ROUND_INTERVALS = Array.from({ length: 16 }, (_, at) =>
  [1, 2, 5].map((digit) => Number(`${digit}e${at - 3}`)),
).flat();
const POWERS_OF_TWO = Array.from({ length: 50 }, (_, power) => 2 ** power);

export function createPlot(host: HTMLElement, { strokes, log, crowded, inBytes }: Layout, live: () => Live): uPlot {
  const [text, grid] = [resolve(host, "var(--muted)"), resolve(host, "var(--line)")];
  const axis = { stroke: text, font: FONT, ticks: { show: false }, gap: 8 };
  const series = strokes.map(({ colour, faint, dotted }): uPlot.Series => {
    const stroke = resolve(host, colourOf(colour));
    return {
      stroke,
      alpha: faint ? 0.24 : 1,
      width: faint ? 1 : 1.75,
      spanGaps: true,
      points: { show: dotted, size: 5.5, fill: stroke },
    };
  });

  const options: uPlot.Options = {
    width: host.clientWidth,
    height: host.clientHeight,
    padding: [10, 26, 0, 0],
    legend: { show: false },
    focus: { alpha: 0.15 },
    series: [{}, ...series],
    scales: {
      x: { time: false, range: () => live().range },
      y: {
        distr: log ? 3 : 1,
        range: (_, min, max) => {
          if (log) return [min / 1.1, max * 1.1];
          if (!min && !max) return [0, 1];
          return inBytes ? [0, max * 1.25] : uPlot.rangeNum(min, max, 0.1, true);
        },
      },
    },
    axes: [
      {
        ...axis,
        size: 32,
        gap: 14,
        space: 70,
        grid: { show: false },
        incrs: ROUND_INTERVALS,
        values: (_, at) => at.map(position),
      },
      {
        ...axis,
        size: 58,
        ...(inBytes && { incrs: POWERS_OF_TWO, size: 66 }),
        grid: { stroke: grid, width: 1 },
        values: (_, at) => at.map((y) => live().format(y)),
        ...(log ? { splits: (_, _a, min, max) => logTicks(min, max), filter: (_, at) => at } : {}),
      },
    ],
    cursor: {
      y: false,
      points: { show: false },
      drag: { setScale: false },
      focus: { prox: crowded ? 12 : -1 },
      sync: { key: "charts" },
      bind: { dblclick: () => () => (live().onZoom(null), null) },
    },
    hooks: {
      draw: [(plot) => drawMarks(plot, live().marks ?? { checkpoints: [], resumes: [] }, text)],
      setCursor: [(plot) => live().onCursor(plot.cursor.idx == null ? null : (plot.data[0][plot.cursor.idx] ?? null))],
      setSeries: [(_, index) => live().onFocus(index === null ? null : index - 1)],
      setSelect: [
        (plot) => {
          const { left, width } = plot.select;
          if (width > 4) live().onZoom([plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
          plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
        },
      ],
    },
  };
  return new uPlot(options, [[], ...strokes.map(() => [])], host);
}

/** Round values, evenly spread. uPlot's own leave a range of less than a decade with none. */
function logTicks(min: number, max: number): number[] {
  if (max / min > 30) {
    const powers = Array.from(
      { length: Math.ceil(Math.log10(max / min)) + 1 },
      (_, at) => Math.floor(Math.log10(min)) + at,
    );
    const ticks = powers.flatMap((power) => (max / min > 1000 ? [1] : [1, 3]).map((digit) => digit * 10 ** power));
    return ticks.filter((tick) => tick >= min && tick <= max);
  }
  const digits = max / min > 1.5 ? 2 : 4;
  return [0.1, 0.3, 0.5, 0.7, 0.9].map((share) => Number((min * (max / min) ** share).toPrecision(digits)));
}
