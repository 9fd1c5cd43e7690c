/** Times opening a job of 100,000 steps, which it adds to the service's database and then removes. */

import { execFileSync } from "node:child_process";
import { expect, test } from "@playwright/test";

const STEPS = 100_000;
const JOB = "ftjob-000000000000000000100000";
const { DATABASE_URL = "", LUTHIER_API_KEY = "" } = process.env;

const sql = (input: string) => execFileSync("psql", ["--quiet", "--set=ON_ERROR_STOP=1", DATABASE_URL], { input });

/** A copy of the newest job that has succeeded, with made-up metrics. */
const FILL = `
  INSERT INTO jobs SELECT (json_populate_record(jobs, '{"id": "${JOB}", "idempotency_key": null}')).*
  FROM jobs WHERE status = 'succeeded' ORDER BY id DESC LIMIT 1;

  INSERT INTO events (job_id, number, step, level, message, data)
  SELECT '${JOB}', step, step, 'info', 'Step ' || step, json_strip_nulls(json_build_object(
    'step', step, 'total_steps', ${STEPS}, 'epoch', step / 33333.3::float8,
    'train_loss', 0.5 + 2 * exp(-step / 9000.0::float8) + random() / 3, 'train_mean_token_accuracy', 0.7 + random() / 9,
    'learning_rate', 1e-4 * (1 + cos(step * pi() / ${STEPS})), 'grad_norm', 0.4 + random(),
    'tokens', 3000 + step % 999, 'tokens_per_second', 9000 + 900 * random(), 'memory_bytes', 7123456789,
    'valid_loss', CASE WHEN step % 1000 = 0 THEN 0.7 + 2 * exp(-step / 9000.0::float8) END
  )) FROM generate_series(1, ${STEPS}) AS step;

  UPDATE jobs SET step = ${STEPS}, last_event = ${STEPS},
    metrics = (SELECT data FROM events WHERE job_id = '${JOB}' AND number = ${STEPS}) WHERE id = '${JOB}';
  VACUUM ANALYZE events;`;

test.beforeAll(() => sql(FILL));
test.afterAll(() => sql(`DELETE FROM jobs WHERE id = '${JOB}'`));

test("a long run opens in under a second", async ({ page }, info) => {
  await page.goto(`/#key=${LUTHIER_API_KEY}`);
  const times = [];
  for (let round = 0; round < 7; round++) {
    await page.goto("about:blank");
    await page.goto(`/#/jobs/${JOB}`, { waitUntil: "commit" });
    // From the start of the navigation until the frame with every chart has been painted.
    await page.waitForFunction(() => document.querySelectorAll("canvas").length >= 6);
    const [time = 0, server] = await page.evaluate(async () => {
      await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
      const metrics = performance.getEntriesByType("resource").find(({ name }) => name.includes("/metrics"));
      return [performance.now(), metrics?.duration ?? NaN].map(Math.round);
    });
    console.log(`${time} ms, of which ${server} ms for the metrics to arrive`);
    times.push(time);
  }
  await expect(page.getByRole("img", { name: "Loss, step 1 to 100,000" })).toBeVisible();
  await page.screenshot({ path: info.outputPath("long-run.png") });
  const median = times.toSorted((a, b) => a - b)[3];
  console.log(`Median: ${median} ms`);
  expect(median).toBeLessThan(1000);
});
