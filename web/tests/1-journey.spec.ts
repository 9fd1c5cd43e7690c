import { expect, type Page } from "@playwright/test";
import { audit, button, download, KEY, link, MODEL, test } from "./support";

const ANSWER = "Ask the front desk.";
const ROWS = Array.from({ length: 60 }, (_, room) => `"Where is room ${room}, please?",${ANSWER}`);
const CSV = ["What the guest wrote,Größe (reply)", ...ROWS].join("\r\n");

const status = (page: Page) => page.locator(".page-head").getByRole("status");
const loss = (page: Page) => page.getByRole("figure", { name: "Loss" });

/** The last step on the loss chart. */
async function lastStep(page: Page): Promise<number> {
  const label = await loss(page).getByRole("img").getAttribute("aria-label");
  return Number(label?.split(" to ")[1]?.replaceAll(",", ""));
}

async function startTraining(page: Page) {
  await expect(page.getByText("Ready to train")).toBeVisible();
  await button(page, "Start training").click();
  await expect(page).toHaveURL(/#\/jobs\/ftjob-/);
}

test("from a CSV with odd columns to a chat with the tuned model", async ({ page }) => {
  await test.step("sign in", async () => {
    await page.goto("/");
    await audit(page, "sign-in");
    await page.goto(`/#key=${KEY}`);
    await expect(page.getByText("Tune your first model")).toBeVisible();
    expect(page.url()).not.toContain(KEY);
    await audit(page, "no-jobs");
  });

  await test.step("upload and preflight", async () => {
    await page.keyboard.press("n");
    await page.getByLabel("Another model").fill(MODEL);
    await page
      .getByLabel("Training file")
      .setInputFiles({ name: "desk.csv", mimeType: "text/csv", buffer: Buffer.from(CSV) });
    await expect(page.getByText("What do the columns mean?")).toBeVisible();
    await expect(button(page, "Start training")).toBeDisabled();
    await audit(page, "new-unmapped");

    await button(page, /^Use “What the guest wrote” as the question/).click();
    const answers = page.getByLabel("Use of the column Größe (reply)");
    await expect(answers).toHaveValue("completion");
    await answers.selectOption("Not used");
    await expect(page.getByText("Choose a column as the answer")).toBeVisible();
    await answers.selectOption("Answer");
    await button(page, "Keep 10% for validation").click();
    const example = page.getByRole("group", { name: "Example row" });
    await expect(example.locator("mark")).toContainText(ANSWER);
    await expect(example.locator("mark")).not.toContainText("Where is room");
    await expect(page.getByRole("img", { name: /^Lengths from/ })).toBeVisible();

    await page.getByLabel("Name", { exact: true }).fill("front-desk");
    await page.getByText("Advanced settings").click();
    // Far more than the test waits for, so that the job cannot end before it is paused.
    await page.getByLabel("Steps", { exact: true }).fill("1000000");
    await page.getByLabel("Warm-up steps").fill("5");
    await page.getByLabel("Learning rate").fill("5e-3");
    await page.getByLabel("Evaluate every").fill("100");
    await page.getByLabel("Sample length").fill("32");
    await expect(page.getByText("Ready to train")).toBeVisible();
    await audit(page, "new-ready");
    await startTraining(page);
  });

  await test.step("watch the loss move, pause and resume", async () => {
    const drawn = () =>
      loss(page)
        .locator("canvas")
        .evaluate((canvas: HTMLCanvasElement) => canvas.toDataURL());
    await expect(status(page)).toHaveText("Running");
    const [step, picture] = [await lastStep(page), await drawn()];
    await expect.poll(() => lastStep(page)).toBeGreaterThan(step + 100);
    expect(await drawn()).not.toBe(picture);

    await button(page, "Pause").click();
    await expect(status(page)).toHaveText("Paused");
    await expect(page.getByRole("list", { name: "Event log" })).toContainText("Saved a checkpoint");
    const pausedAt = await lastStep(page);
    await button(page, "Resume").click();
    await expect.poll(() => lastStep(page)).toBeGreaterThan(pausedAt);
    await expect(loss(page)).toContainText("Resumed");

    await button(page, "Cancel").click();
    await button(page, "Cancel the job").click();
    await expect(status(page)).toHaveText("Cancelled");
  });

  await test.step("clone it, and let the clone finish", async () => {
    await link(page, "Clone").click();
    await page.getByLabel("Name", { exact: true }).fill("front-desk-short");
    await page.getByText("Advanced settings").click();
    await page.getByLabel("Steps", { exact: true }).fill("200");
    await startTraining(page);
    await expect(status(page)).toHaveText("Succeeded");
    await expect.poll(() => lastStep(page)).toBe(200);
    await expect(page.getByRole("region", { name: "Sample answers" }).locator(".tuned").first()).toContainText(ANSWER);
    await audit(page, "job");

    await loss(page).getByRole("img").press("+");
    await expect.poll(() => lastStep(page)).toBe(150);
    await page.getByLabel("Log scale").check();
    await loss(page)
      .locator(".u-over")
      .dragTo(loss(page).locator(".u-over"), { sourcePosition: { x: 20, y: 50 }, steps: 4 });
    await expect.poll(() => lastStep(page)).toBeLessThan(110);
    await button(page, "Show all").click();
    await expect.poll(() => lastStep(page)).toBe(200);
  });

  await test.step("download", async () => {
    await button(page, "Download").click();
    const format = (name: string) => page.getByRole("listitem", { name });
    expect((await download(link(format("Adapter"), "Download"))).includes("adapter_model.safetensors")).toBe(true);
    await button(format("Merged model"), "Prepare").click();
    expect((await download(link(format("Merged model"), /^Download/))).includes("config.json")).toBe(true);
    expect(
      String(await download(button(page, "CSV")))
        .trim()
        .split("\n"),
    ).toHaveLength(201);
    await audit(page, "download");
    await page.keyboard.press("Escape");
    await expect(button(page, "Download")).toBeFocused();
  });

  await test.step("chat", async () => {
    await link(page, "Chat").click();
    await page.getByLabel("Longest answer").selectOption("64");
    await page.getByLabel("Message", { exact: true }).fill("Where is room 7, please?");
    await page.keyboard.press("Enter");
    await expect(page.getByRole("group", { name: "Tuned model" })).toContainText(ANSWER);
    await expect(button(page, "Send")).toBeVisible();
    await expect(page.getByRole("group", { name: "Base model" })).not.toContainText(ANSWER);
    await expect(page.getByRole("alert")).toHaveCount(0);
    await audit(page, "playground");
  });

  await test.step("search and compare", async () => {
    await link(page, "Jobs").click();
    const names = page.locator("[data-row-link]");
    await expect(names).toHaveText(["front-desk-short", "front-desk"]);
    for (const key of "jxjx/") await page.keyboard.press(key);
    await audit(page, "jobs");
    await page.keyboard.type("short");
    await expect(names).toHaveText(["front-desk-short"]);
    await link(page, "Compare 2").click();
    await expect(page.getByRole("figure").locator(".swatch")).toHaveCount(2);
    await expect(page.locator("th code")).toHaveText(["max_steps"]);
    await page.getByRole("radio", { name: "Tokens" }).check();
    await expect(page.getByRole("img", { name: /^Training loss, tokens/ })).toBeVisible();
    await button(page, "max_steps").click();
    await button(page, "max_steps").click();
    await expect(names).toHaveText(["front-desk", "front-desk-short"]);
    await page.getByLabel("Colour").selectOption("hyperparameters.max_steps");
    await expect(page.locator(".legend .group")).toHaveText(["200", "1000000"]);
    await names.last().hover();
    await expect(page.locator(".legend .pointed")).toContainText("front-desk-short");
    await audit(page, "compare");
    await page.goBack();
    await expect(link(page, "Compare 2")).toBeVisible();
  });
});
