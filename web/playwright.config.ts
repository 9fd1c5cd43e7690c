import { defineConfig } from "@playwright/test";

// tests/e2e/dashboard.rs starts an empty service and sets these variables.
export default defineConfig({
  projects: ["tests", "bench"].map((name) => ({ name, testDir: name })),
  workers: 1,
  forbidOnly: true,
  reporter: "list",
  // Only a failing test waits this long.
  timeout: 300_000,
  expect: { timeout: 60_000 },
  use: {
    baseURL: process.env.LUTHIER_URL,
    viewport: { width: 1360, height: 900 },
    reducedMotion: "reduce",
    actionTimeout: 60_000,
    screenshot: "only-on-failure",
    launchOptions: { executablePath: process.env.LUTHIER_TEST_CHROMIUM, args: ["--disable-gpu", "--disable-quic"] },
  },
});
