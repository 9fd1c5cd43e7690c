/** Hands an address, or bytes with their file's name, to the browser's downloads. */
export function save(source: string | Blob, name = "") {
  const href = typeof source === "string" ? source : URL.createObjectURL(source);
  Object.assign(document.createElement("a"), { href, download: name }).click();
  if (href !== source) setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export type Cell = string | number | null | undefined;

/** Text that a spreadsheet would run as a formula gets a leading apostrophe. */
function csvCell(cell: Cell): string {
  if (typeof cell !== "string") return String(cell ?? "");
  return `"${cell.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
}

export function saveCsv(rows: Cell[][], name: string) {
  // The byte order mark tells Excel that the text is UTF-8.
  save(new Blob(["\uFEFF", ...rows.map((row) => `${row.map(csvCell).join(",")}\r\n`)], { type: "text/csv" }), name);
}
