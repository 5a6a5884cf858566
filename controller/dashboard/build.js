// Bundles src/ into static/, which the server sends as it is. With --watch, it does so after each change.
import { readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { context } from "esbuild";

/** The licences of the bundled packages ask that their texts go along. */
function writeLicences(inputs) {
  const packages = new Set(inputs.flatMap((path) => path.match(/^.*node_modules\/(@[^/]+\/)?[^/]+/)?.[0] ?? []));
  const texts = [...packages].sort().map((directory) => {
    const { name, version, license } = JSON.parse(readFileSync(`${directory}/package.json`, "utf8"));
    const files = readdirSync(directory).filter((file) => /^(licen[cs]e|notice)/i.test(file));
    const text = files.map((file) => readFileSync(`${directory}/${file}`, "utf8")).join("\n");
    return `== ${name} ${version} (${license})\n\n${text}`;
  });
  writeFileSync("static/licences.txt", texts.join("\n\n"));
}

rmSync("static", { recursive: true, force: true });
const bundler = await context({
  entryPoints: ["src/main.tsx", "src/index.html", "src/icon.svg"],
  outdir: "static",
  assetNames: "[name]",
  loader: { ".html": "copy", ".svg": "copy", ".woff2": "file" },
  target: ["chrome123", "firefox120", "safari17.5"],
  format: "esm",
  bundle: true,
  minify: true,
  legalComments: "none",
  metafile: true,
});
writeLicences(Object.keys((await bundler.rebuild()).metafile.inputs));
await (process.argv.includes("--watch") ? bundler.watch() : bundler.dispose());
