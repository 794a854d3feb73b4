// Loaded by every Node.js that a check starts. It has Jest and Vitest write their JSON reports,
// and it is the reporter that `node --test` is given.
const fs = require("fs");
const path = require("path");

const report = path.join(__dirname, "reports", `${Date.now() * 1000}-${process.pid}`);
const given = (flag) => process.argv.some((word) => flag.test(word));
const runner = /(?:\.bin|bin|vitest)\/(jest|vitest)(?:\.[cm]?js)?$/.exec(process.argv[1] || "");

if (runner && !process.env.LOOPWARDEN_IN_TEST && !process.env.PYTEST_CURRENT_TEST) {
  process.env.LOOPWARDEN_IN_TEST = "1";
  const flags = {
    jest: ["--json", `--outputFile=${report}.json`],
    vitest: [...(given(/^--reporter/) ? [] : ["--reporter=default"]), "--reporter=json", `--outputFile.json=${report}.json`],
  }[runner[1]];
  const end = process.argv.indexOf("--");
  if (!given(/^--(json|output-?file|reporter=json)/i)) {
    process.argv.splice(end < 0 ? process.argv.length : end, 0, ...flags);
  }
}

module.exports = async function* (events) {
  const rows = [];
  const titles = [];
  for await (const { type, data } of events) {
    if (type === "test:start") titles[data.nesting] = data.name;
    if (type !== "test:pass" && type !== "test:fail") continue;
    const file = data.file || "";
    let status = data.skip || data.todo ? "skipped" : type === "test:pass" ? "passed" : "failed";
    if (data.nesting === 0 && path.resolve(data.name) === file) {
      // The whole file stands as one test: it is a plain script, or it ended before its tests did.
      if (fs.readFileSync(file, "utf8").includes("node:test")) status = status === "failed" ? "broken" : "";
      if (status) rows.push([status, "", file]);
    } else if (data.details?.type !== "suite") {
      rows.push([status, [...titles.slice(0, data.nesting), data.name].join(" > "), file]);
    }
  }
  yield JSON.stringify(rows);
};
