const MISSING = "–";

type Maybe = number | null | undefined;
const orMissing = (format: (value: number) => string) => (value: Maybe) => (value == null ? MISSING : format(value));
const numbers = (options: Intl.NumberFormatOptions) => {
  const formatter = new Intl.NumberFormat("en", options);
  return orMissing((value) => formatter.format(value));
};

export const count = numbers({ maximumFractionDigits: 0 });
export const compact = numbers({ notation: "compact", maximumSignificantDigits: 3 });
/** On an axis of steps, epochs or tokens. */
export const position = (value: number) => (value >= 1e6 ? millions : exact)(value);
const exact = numbers({ maximumFractionDigits: 3 });
const millions = numbers({ notation: "compact", maximumSignificantDigits: 7 });
export const percent = numbers({ style: "percent", maximumFractionDigits: 1 });

/** Four significant digits at most, with an exponent where zeros would be hard to count. */
export const decimal = orMissing((value) => {
  const rounded = Number(value.toPrecision(4));
  const size = Math.abs(rounded);
  return size > 0 && (size < 1e-3 || size >= 1e6) ? Number(value.toPrecision(3)).toExponential() : String(rounded);
});

/** With a fixed number of places, so that a column of them lines up. */
export const loss = orMissing((value) => (value && Math.abs(value) < 1e-3 ? decimal(value) : value.toFixed(4)));

export const bytes = orMissing((value) => {
  const power = Math.min(Math.floor(Math.log2(Math.max(value, 1)) / 10), 4);
  const scaled = value / 1024 ** power;
  return `${scaled.toFixed(power && scaled < 10 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
});

export function duration(seconds: number): string {
  const minutes = Math.round(seconds / 60);
  if (seconds < 59.5) return `${Math.max(Math.round(seconds), 1)} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${Math.round(minutes / 1440)} days`;
}

export function plural(value: number, noun: string): string {
  return `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** `learning_rate` as "Learning rate". */
export function words(name: string): string {
  return name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
}

/** A model's name without its owner or parent folders. */
export function shortModel(model: string): string {
  return model.split("/").findLast(Boolean) ?? model;
}
