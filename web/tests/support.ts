import { readFile } from "node:fs/promises";
import { AxeBuilder } from "@axe-core/playwright";
import { test as base, expect, type Locator, type Page } from "@playwright/test";

function variable(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`${name} is not set. Run these tests with \`cargo test --test e2e dashboard\`.`);
  return value;
}

export const KEY = variable("LUTHIER_API_KEY");
export const MODEL = variable("LUTHIER_TEST_MODEL");
export const BINARY = variable("LUTHIER_TEST_BINARY");
export const AUTHORIZED = { headers: { Authorization: `Bearer ${KEY}` } };

/** `problems` gathers console errors, uncaught errors and outside requests. A test fails if any are left. */
export const test = base.extend<{ problems: string[] }>({
  problems: [
    async ({ page, baseURL }, run) => {
      const problems: string[] = [];
      page.on("console", (message) => message.type() === "error" && problems.push(message.text()));
      page.on("pageerror", (error) => problems.push(String(error)));
      page.on("request", (request) => new URL(request.url()).origin !== baseURL && problems.push(request.url()));
      await run(problems);
      expect(problems).toEqual([]);
    },
    { auto: true },
  ],
});

export const button = (within: Page | Locator, name: string | RegExp) =>
  within.getByRole("button", { name, exact: true });
export const link = (within: Page | Locator, name: string | RegExp) => within.getByRole("link", { name, exact: true });

export async function download(control: Locator): Promise<Buffer> {
  const [file] = await Promise.all([control.page().waitForEvent("download"), control.click()]);
  return readFile(await file.path());
}

/**
 * Checks the page with axe in both themes, and that it fits a phone. With `LUTHIER_TEST_SCREENSHOTS` set to a folder, it
 * leaves a picture of each there.
 */
export async function audit(page: Page, name: string) {
  const folder = process.env.LUTHIER_TEST_SCREENSHOTS;
  const picture = async (kind: string) =>
    folder && page.screenshot({ path: `${folder}/${name}-${kind}.png`, fullPage: true });
  await expect(page.getByRole("status", { name: "Loading" })).toHaveCount(0);
  for (const colorScheme of ["dark", "light"] as const) {
    await page.emulateMedia({ colorScheme });
    await expect(page.locator("html")).toHaveCSS("color-scheme", colorScheme);
    // The themes differ only in their colours. Legacy mode spares a second tab, which only frames need.
    const axe = new AxeBuilder({ page }).setLegacyMode();
    const { violations } = await (colorScheme === "dark" ? axe.withRules("color-contrast") : axe).analyze();
    const serious = violations.filter(({ impact }) => impact === "serious" || impact === "critical");
    const found = serious.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
    expect.soft(found, `axe on ${name}, ${colorScheme}`).toEqual([]);
    await picture(colorScheme);
  }
  const size = page.viewportSize();
  await page.setViewportSize({ width: 375, height: 760 });
  expect.soft(await page.evaluate(() => document.documentElement.scrollWidth), `${name} on a phone`).toBe(375);
  await picture("phone");
  if (size) await page.setViewportSize(size);
}
