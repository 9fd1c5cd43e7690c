import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";
import { expect, type APIRequestContext } from "@playwright/test";
import { audit, AUTHORIZED, BINARY, button, download, KEY, link, MODEL, test } from "./support";

/** Markup, a formula, and every quote of the shell, YAML and Python. */
const AWKWARD = `=<img src=x> '"$(echo a)\`b\` \\n #: {{c}}`;

async function createJob(request: APIRequestContext, rows: string, fields: string): Promise<string> {
  const file = { name: "rows.jsonl", mimeType: "text/plain", buffer: Buffer.from(rows) };
  const id = async (reply: Promise<{ json: () => Promise<unknown> }>) =>
    ((await (await reply).json()) as { id: string }).id;
  const upload = await id(request.post("/v1/files", { ...AUTHORIZED, multipart: { purpose: "fine-tune", file } }));
  const data = `{"model": ${JSON.stringify(MODEL)}, "training_file": "${upload}", ${fields}}`;
  const headers = { ...AUTHORIZED.headers, "Content-Type": "application/json" };
  return id(request.post("/v1/fine_tuning/jobs", { headers, data: Buffer.from(data) }));
}

test.beforeEach(({ page }) => page.goto(`/#key=${KEY}`));

test("a failure comes first, and users' text stays text in pages, CSV and code", async ({ page, request }, info) => {
  const metadata = { note: `${AWKWARD}\nno\t\u001b`, on: "no" };
  const fields = `"suffix": ${JSON.stringify(AWKWARD)}, "metadata": ${JSON.stringify(metadata)}, "seed": 18446744073709551615`;
  const id = await createJob(request, '{"prompt": "a", "completion": "b"}\n{"prompt": \n', fields);
  await page.goto(`/#/jobs/${id}`);
  await expect(page.getByRole("heading", { level: 1 })).toHaveText(AWKWARD);
  await expect(page.locator(".page-head + ul")).toContainText("rows.jsonl, line 2");
  await audit(page, "failed");

  await button(page, "Copy as code").click();
  const python = process.env.LUTHIER_TEST_PYTHON;
  if (!python) console.log("SKIPPED running the copied Python: LUTHIER_TEST_PYTHON is not set");
  const commands = { YAML: [BINARY, "submit"], curl: ["sh"], ...(python && { Python: [python] }) };
  for (const [language, [program = "", ...options]] of Object.entries(commands)) {
    await page.getByRole("radio", { name: language }).check();
    const file = info.outputPath(`job.${language.toLowerCase()}`);
    writeFileSync(file, (await page.getByRole("group", { name: language }).textContent()) ?? "");
    const copy = /ftjob-\w+/.exec(String(execFileSync(program, [...options, file], { stdio: "pipe" })))?.[0];
    expect(copy).not.toBe(id);
    const job = await (await request.get(`/v1/fine_tuning/jobs/${copy}`, AUTHORIZED)).text();
    expect(JSON.parse(job), language).toMatchObject({ suffix: AWKWARD, metadata });
    expect(job, language).toContain('"seed":18446744073709551615');
  }
  await audit(page, "code");
  await button(page, "Close").click();

  await link(page, "Change the settings and try again").click();
  await button(page, "Skip the faulty rows").click();
  await expect(page.getByText("Ready to train")).toBeVisible();

  await link(page, "Jobs").click();
  await expect(link(page, AWKWARD).first()).toBeVisible();
  const csv = String(await download(button(page, "Save this list as CSV")));
  expect(csv).toContain(`,"'=<img src=x> '""$(echo a)`);
  expect(csv).toContain("18446744073709551615");
});

test("workers, files, the reference and the shortcuts", async ({ page }) => {
  await link(page, "Workers").click();
  await expect(page.getByRole("cell", { name: /cpu/ })).toBeVisible();
  await audit(page, "workers");

  await link(page, "Files").click();
  await page
    .getByLabel("Upload a file")
    .setInputFiles({ name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("Hello") });
  expect(String(await download(button(page, "Download notes.txt")))).toBe("Hello");
  await audit(page, "files");
  await button(page, "Delete notes.txt").click();
  await button(page, "Delete the file").click();
  await expect(page.getByText("notes.txt")).toHaveCount(0);

  await link(page, "API").click();
  await page.getByText("/v1/chat/completions", { exact: true }).click();
  await expect(page.getByText("max_completion_tokens", { exact: true }).first()).toBeVisible();
  await audit(page, "reference");
  await page.keyboard.press("?");
  await audit(page, "shortcuts");
});

test("a new project's key signs in, sees no other's jobs, and is signed out when revoked", async ({
  page,
  problems,
}) => {
  await link(page, "Keys").click();
  await button(page, "New project").click();
  await page.getByLabel("Name").fill("support");
  await button(page, "Save the project").click();
  await link(page.getByRole("row", { name: /support/ }), "Show keys").click();
  await button(page, "New key").click();
  await page.getByLabel("Name").fill("laptop");
  await page.keyboard.press("Enter");
  const signIn = await page.getByRole("group", { name: "the link" }).innerText();
  await button(page, "Close").click();
  await audit(page, "keys");

  await page.goto(signIn);
  await expect(page.getByText("Tune your first model")).toBeVisible();
  await link(page, "Keys").click();
  await button(page, "Revoke laptop").click();
  await button(page, "Revoke the key").click();
  await expect(page.getByRole("alert")).toContainText("That key is not valid");
  expect(problems.splice(0).filter((problem) => !problem.includes("401"))).toEqual([]);
});

test("an outage shows, and the page catches up after it", async ({ page, request, problems }) => {
  const id = await createJob(request, '{"text": "Some words."}', '"hyperparameters": {"max_steps": 20}');
  await page.route("**/v1/**", (route) => route.abort());
  await page.goto(`/#/jobs/${id}`);
  await expect(page.getByText("Reconnecting")).toBeVisible();
  await audit(page, "outage");
  await page.unrouteAll();
  await expect(page.getByRole("img", { name: "Loss, step 1 to 20" })).toBeVisible();
  await expect(page.getByText("Reconnecting")).toHaveCount(0);
  expect(problems.splice(0).filter((problem) => !problem.includes("ERR_FAILED"))).toEqual([]);
});
