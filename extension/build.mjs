// The views are bundled three times: for JupyterLab, for the inline widget and for `to_html`.
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { gzipSync } from "node:zlib";
import { build } from "esbuild";

const STATIC = "../tensorscope/static";
const common = { bundle: true, format: "esm", target: "es2022", logLevel: "warning" };
const shipped = { ...common, minify: true, metafile: true, outdir: STATIC };

const results = await Promise.all(
  [
    { ...shipped, entryPoints: ["src/widget.tsx"] },
    { ...shipped, entryPoints: ["src/standalone.tsx"], format: "iife" },
    // jupyter-builder bundles this one's packages, and lists their licences.
    { ...common, entryPoints: ["src/plugin.tsx"], outdir: "lib", packages: "external" },
  ].map(build),
);
const worker = readFileSync("node_modules/elkjs/lib/elk-worker.min.js");
writeFileSync(`${STATIC}/elk-worker.min.js.gz`, gzipSync(worker));

const inputs = results.flatMap((result) => Object.keys(result.metafile?.inputs ?? {}));
const packages = inputs.flatMap((path) => /^node_modules\/([^/]+)/.exec(path)?.[1] ?? []);
const licences = [...new Set([...packages, "elkjs"])].sort().map((name) => {
  const file = readdirSync(`node_modules/${name}`).find((entry) => /^licen[cs]e/i.test(entry));
  return `== ${name} ==\n\n${readFileSync(`node_modules/${name}/${file}`, "utf8")}`;
});
writeFileSync(`${STATIC}/third-party-licenses.txt`, licences.join("\n\n"));
