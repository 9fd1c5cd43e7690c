import { defineConfig } from "vite";

const service = process.env.LUTHIER_URL ?? "http://127.0.0.1:8080";

export default defineConfig({
  // Relative addresses keep working under a proxy's path prefix.
  base: "./",
  build: {
    // The Content-Security-Policy allows no data: URLs.
    assetsInlineLimit: 0,
    // The first versions with `light-dark()`, which would otherwise be rewritten.
    cssTarget: ["chrome123", "firefox120", "safari17.5"],
    chunkSizeWarningLimit: 700,
    reportCompressedSize: false,
    license: { fileName: "licenses.txt" },
    // "use client" means something only to frameworks that render on a server.
    rolldownOptions: { onLog: (level, log, pass) => log.code === "MODULE_LEVEL_DIRECTIVE" || pass(level, log) },
  },
  server: { proxy: { "^/(v1/|downloads/|openapi.json)": { target: service } } },
});
