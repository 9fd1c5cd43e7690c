import { colourOf, PALETTE_SIZE, type Line } from "./series";

interface LegendProps {
  lines: Line[];
  /** The x under the pointer. */
  cursor: number | null;
  focused: number | null;
  onFocus: (line: number | null) => void;
}

/** The line's last value at or before `x`. */
function valueAt(line: Line, x: number | null) {
  return line.y.findLast((value, index) => value !== null && (x === null || (line.x[index] ?? 0) <= x));
}

/** Each line and its value. Where colour cannot tell them apart, what the colours mean and the line in focus. */
export function Legend({ lines, cursor, focused, onFocus }: LegendProps) {
  const entry = (line: Line) => (
    <>
      <Swatch colour={line.colour} />
      {line.label} <b>{line.metric.format(valueAt(line, cursor))}</b>
    </>
  );
  const groups = new Map(lines.flatMap(({ colour, group }) => (group === undefined ? [] : [[colour, group] as const])));
  if (!groups.size && lines.length <= PALETTE_SIZE) {
    return lines.map((line, index) => (
      <span
        key={line.label}
        className={index === focused ? "focused" : undefined}
        onPointerEnter={() => onFocus(index)}
        onPointerLeave={() => onFocus(null)}
      >
        {entry(line)}
      </span>
    ));
  }
  const line = lines[focused ?? -1];
  return (
    <>
      {[...groups]
        .sort(([a], [b]) => a - b)
        .map(([colour, group]) => (
          <span key={colour} className="group" title={group}>
            <Swatch colour={colour} />
            {group}
          </span>
        ))}
      <span className="pointed">{line ? entry(line) : "Point at a line or a row to single out its job."}</span>
    </>
  );
}

export function Swatch({ colour }: { colour: number }) {
  return <i className="swatch" style={{ background: colourOf(colour) }} />;
}
